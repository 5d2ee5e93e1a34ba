//! The same dtypes, in safetensors' names and in ours.

use safetensors::Dtype;
use tensorverbs::DType;

const SAME: [(Dtype, DType); 19] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::U8, DType::U8),
    (Dtype::I8, DType::I8),
    (Dtype::U16, DType::U16),
    (Dtype::I16, DType::I16),
    (Dtype::U32, DType::U32),
    (Dtype::I32, DType::I32),
    (Dtype::U64, DType::U64),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
    (Dtype::C64, DType::C64),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::F8_E8M0, DType::F8E8M0),
    (Dtype::F8_E4M3FNUZ, DType::F8E4M3Fnuz),
    (Dtype::F8_E5M2FNUZ, DType::F8E5M2Fnuz),
];

/// `None` for a type that is smaller than a byte.
pub fn from_file(dtype: Dtype) -> Option<DType> {
    SAME.iter()
        .find(|(theirs, _)| *theirs == dtype)
        .map(|&(_, ours)| ours)
}

pub fn to_file(dtype: DType) -> Option<Dtype> {
    SAME.iter()
        .find(|(_, ours)| *ours == dtype)
        .map(|&(theirs, _)| theirs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_dtype_has_the_same_name_and_size_in_a_file() {
        for &ours in DType::ALL {
            let theirs = to_file(ours).unwrap();
            assert_eq!(
                (theirs.to_string().to_lowercase(), theirs.bitsize()),
                (ours.name().into(), ours.size() * 8)
            );
            assert_eq!(from_file(theirs), Some(ours));
        }
    }
}
