//! The types that a saved array's values come in.

use std::sync::LazyLock;

use recogem_contract::Dtype;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Element {
    /// One of the types that a version stores.
    Float(Dtype),
    F64,
    /// FP8 with three bits of mantissa, and no infinities.
    E4M3,
    /// FP8 that is the upper byte of an f16.
    E5M2,
    /// A power of two, as some FP8 checkpoints have for scales.
    E8M0,
    Signed(usize),
    Unsigned(usize),
    /// NumPy's text: so many characters in UTF-32, filled up with zeros.
    Text(usize),
    /// Anything else, with why it cannot be used. That matters only if something needs it.
    Unusable(String),
}

static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|byte| {
        let (exponent, mantissa) = ((byte >> 3 & 15) as i32, (byte & 7) as f32 / 8.0);
        let size = match exponent {
            15 if byte & 7 == 7 => f32::NAN,
            0 => mantissa / 64.0,
            _ => (1.0 + mantissa) * 2f32.powi(exponent - 7),
        };
        if byte < 128 { size } else { -size }
    })
});

impl Element {
    /// A type that is not read, by the name that its file gives it.
    pub fn other(name: impl std::fmt::Display) -> Self {
        Self::Unusable(format!("is saved as {name}, a type that is not read"))
    }

    /// The bytes of one value, if they are known.
    pub fn size(&self) -> Option<usize> {
        Some(match *self {
            Self::Float(dtype) => dtype.size(),
            Self::F64 => 8,
            Self::E4M3 | Self::E5M2 | Self::E8M0 => 1,
            Self::Signed(bytes) | Self::Unsigned(bytes) => bytes,
            Self::Text(characters) => 4 * characters,
            Self::Unusable(_) => return None,
        })
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, Self::Signed(_) | Self::Unsigned(_))
    }

    /// The type that holds these values in a version, or why a model cannot read them.
    pub fn dtype(&self) -> Result<Dtype, String> {
        match self {
            Self::Float(dtype) => Ok(*dtype),
            Self::F64 => Ok(Dtype::F32),
            Self::E4M3 | Self::E5M2 | Self::E8M0 => Ok(Dtype::Bf16),
            Self::Signed(_) | Self::Unsigned(_) => Err("holds integers, and not floats".into()),
            Self::Text(_) => Err("holds text, and not floats".into()),
            Self::Unusable(why) => Err(why.clone()),
        }
    }

    /// Widens little-endian `bytes` of a type that has a [`dtype`](Self::dtype).
    pub fn widen(&self, bytes: &[u8], out: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], out: &mut [f32], read: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, raw)| *out = read(*raw));
        }
        match self {
            Self::Float(dtype) => dtype.widen(bytes, out),
            Self::F64 => each(bytes, out, |raw| f64::from_le_bytes(raw) as f32),
            Self::E4M3 => {
                let values = &*E4M3;
                each(bytes, out, |[byte]| values[usize::from(byte)]);
            }
            Self::E5M2 => each(bytes, out, |[byte]| half::f16::from_le_bytes([0, byte]).to_f32()),
            Self::E8M0 => each(bytes, out, |[byte]| f32::from_bits(u32::from(byte) << 23)),
            _ => out.fill(f32::NAN),
        }
    }

    /// One value, if it is a whole number. A float counts only where its type holds every integer.
    pub fn whole(&self, raw: &[u8]) -> Option<i128> {
        let (value, digits) = match *self {
            Self::Signed(_) | Self::Unsigned(_) => {
                let negative = matches!(self, Self::Signed(_)) && *raw.last()? >= 128;
                let mut wide = [if negative { 255 } else { 0 }; 16];
                wide[..raw.len()].copy_from_slice(raw);
                return Some(i128::from_le_bytes(wide));
            }
            Self::F64 => (f64::from_le_bytes(raw.try_into().ok()?), f64::MANTISSA_DIGITS),
            Self::Float(dtype) => {
                let mut value = [0.0];
                dtype.widen(raw, &mut value);
                let digits = match dtype {
                    Dtype::F32 => f32::MANTISSA_DIGITS,
                    Dtype::F16 => half::f16::MANTISSA_DIGITS,
                    Dtype::Bf16 => half::bf16::MANTISSA_DIGITS,
                };
                (value[0].into(), digits)
            }
            _ => return None,
        };
        (value.fract() == 0.0 && value.abs() < (1u64 << digits) as f64).then_some(value as i128)
    }
}
