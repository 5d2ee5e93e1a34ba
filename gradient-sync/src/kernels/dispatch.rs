//! Picks an instruction set at run time, and compiles a portable body for each.

use std::sync::LazyLock;

/// An instruction set that this CPU has. Only detection makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InstructionSet(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    /// What the whole program is compiled for: SSE2 on x86-64, NEON on AArch64.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl InstructionSet {
    pub(super) const BASELINE: Self = Self(Level::Baseline);

    /// The widest instruction set of this CPU.
    pub(crate) fn best() -> Self {
        static BEST: LazyLock<InstructionSet> = LazyLock::new(|| {
            InstructionSet::available()
                .last()
                .unwrap_or(InstructionSet::BASELINE)
        });
        *BEST
    }

    /// Every instruction set of this CPU, narrowest first.
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        [
            Some(Self::BASELINE),
            #[cfg(target_arch = "x86_64")]
            x86::has_avx2().then_some(Self(Level::Avx2)),
            #[cfg(target_arch = "x86_64")]
            x86::has_avx512().then_some(Self(Level::Avx512)),
        ]
        .into_iter()
        .flatten()
    }

    #[inline(always)]
    pub(super) fn level(self) -> Level {
        self.0
    }

    pub(crate) fn name(self) -> &'static str {
        match self.0 {
            Level::Baseline if cfg!(target_feature = "neon") => "NEON",
            Level::Baseline if cfg!(target_feature = "sse2") => "SSE2",
            Level::Baseline => "scalar",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "AVX-512",
        }
    }

    /// Runs `body` compiled for this instruction set, which it receives as a constant.
    ///
    /// Only inlined code is compiled that way: mark `body`, and what it calls, `#[inline(always)]`.
    #[inline(always)]
    pub(crate) fn run(self, body: impl FnOnce(Self)) {
        match self.level() {
            Level::Baseline => body(Self::BASELINE),
            // SAFETY: this level is only made after `has_avx2`.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { x86::run_avx2(body) },
            // SAFETY: this level is only made after `has_avx512`.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { x86::run_avx512(body) },
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{InstructionSet, Level};

    pub(super) fn has_avx2() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "avx2,f16c")]
    pub(super) fn run_avx2(body: impl FnOnce(InstructionSet)) {
        body(InstructionSet(Level::Avx2));
    }

    pub(super) fn has_avx512() -> bool {
        has_avx2()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    pub(super) fn run_avx512(body: impl FnOnce(InstructionSet)) {
        body(InstructionSet(Level::Avx512));
    }
}
