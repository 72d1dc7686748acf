//! The forms in which each value must exist on the card, found from its readers. A GEMM can then write
//! them all as it stores its result.

use std::ops::BitOrAssign;

use recogem_engine_stages::{Experts, Ffn, Linear, Operator, ValueId};

use crate::{
    bucket::Bucket,
    fused::{Fused, Op, Program},
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Format {
    pub bf16: bool,
    pub fp8: bool,
    /// Each row's sum of squares, for a norm that is folded into GEMMs.
    pub squares: bool,
    /// With `squares`, each row's sum too, for a LayerNorm.
    pub sums: bool,
}

impl Format {
    pub const BF16: Self = Self::operand(false);

    /// What a GEMM of this precision reads.
    pub const fn operand(fp8: bool) -> Self {
        Self { bf16: !fp8, fp8, squares: false, sums: false }
    }
}

impl BitOrAssign for Format {
    fn bitor_assign(&mut self, Self { bf16, fp8, squares, sums }: Self) {
        *self = Self {
            bf16: self.bf16 | bf16,
            fp8: self.fp8 | fp8,
            squares: self.squares | squares,
            sums: self.sums | sums,
        };
    }
}

pub struct Formats(Vec<Format>);

impl Formats {
    /// Norms must be folded already, and no other GEMM fused yet.
    pub fn new(program: &Program, bucket: Bucket) -> Self {
        let (mut formats, mut aliases) =
            (vec![Format::default(); program.value_count()], Vec::new());
        for stage in program.stages.iter().rev() {
            let operand = Format::operand(bucket.is_fp8(stage.kind));
            stage.outputs.iter().for_each(|output| formats[output.index()] |= Format::BF16);
            for node in stage.nodes.iter().rev() {
                let reads = match node.op {
                    Op::Linear(Linear { input, residual, .. })
                    | Op::Ffn(Ffn { input, residual, .. }) => {
                        vec![(Some(input), operand), (residual, Format::BF16)]
                    }
                    // The router reads bf16 in any precision.
                    Op::Experts(Experts { input, residual, .. }) => {
                        vec![
                            (Some(input), Format { bf16: true, ..operand }),
                            (residual, Format::BF16),
                        ]
                    }
                    Op::Fused(Fused::FoldedNorm { ref norm, entirely: true }) => {
                        aliases.push((node.out, norm.input));
                        let read = formats[node.out.index()];
                        // cuBLASLt writes no squares, so in bf16 the norm's reader adds them up.
                        let format = match bucket.target.capabilities.wgmma || read.fp8 {
                            true => Format { squares: true, sums: norm.centered, ..read },
                            false => read,
                        };
                        vec![(Some(norm.input), format)]
                    }
                    ref op => op.inputs().into_iter().map(|v| (Some(v), Format::BF16)).collect(),
                };
                for (input, format) in reads {
                    input.into_iter().for_each(|input| formats[input.index()] |= format);
                }
            }
        }
        // A norm with no kernel is its input, and so has all the formats of that.
        aliases
            .into_iter()
            .for_each(|(norm, input)| formats[norm.index()] = formats[input.index()]);
        Self(formats)
    }

    /// Nothing for a value that a later pass added, which only its own fused operator reads.
    pub fn of(&self, value: ValueId) -> Format {
        self.0.get(value.index()).copied().unwrap_or_default()
    }
}
