//! Arrays of ndarray, to and from the device.

use tensorverbs::tensor_transport::ndarray::{Ix2, array};
use tensorverbs::{Gpu, Link};

use crate::support::{Job, assert_mentions};

#[test]
#[ignore = "needs a CUDA driver"]
fn a_tensor_on_the_device_is_copied_but_not_viewed() {
    Job::new(Link::Shm, 1).run(|group| {
        let node = group.transport().with_pool(Gpu::new(0).unwrap().pool());
        let matrix = array![[1u32, 2, 3], [4, 5, 6]];
        let mut tensor = node.copy_of_array(&matrix.t()).unwrap();
        assert_eq!(tensor.to_array::<u32, Ix2>().unwrap(), matrix.t());
        assert_mentions(tensor.as_array::<u32, Ix2>().unwrap_err(), &["GPU"]);
        assert_mentions(tensor.as_array_mut::<u32, Ix2>().unwrap_err(), &["GPU"]);
    });
}
