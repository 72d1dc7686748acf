//! NumPy's `.npy` file, and its `.npz` archive of them. Only headers are read.

use anyhow::{Context, Result, ensure};
use recogem_contract::Dtype;
use recogem_version::Content;

use super::{Saved, Tensors, archive::Entries, element::Element};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
const MAX_HEADER: u64 = 1 << 20;
/// Most characters of each text in an array, so that its size in bytes cannot overflow.
const MAX_CHARACTERS: usize = 1 << 20;

pub(super) fn read_archive(entries: &Entries) -> Result<Tensors> {
    let array = |(name, file): (&Vec<u8>, _)| {
        let name = String::from_utf8_lossy(name.strip_suffix(b".npy").unwrap_or(name));
        Ok((name.to_string(), read(file).with_context(|| format!("the array `{name}`"))?))
    };
    entries.iter().map(array).collect()
}

pub(super) fn read(file: &Content) -> Result<Saved> {
    const TRUNCATED: &str = "the file is truncated";
    let start = file.slice(0..12).context(TRUNCATED)?.read()?;
    ensure!(start.starts_with(MAGIC), "it is not a NumPy array");
    // Version 1 has two bytes for the header's length, and later ones four.
    let begin = if start[6] == 1 { 10 } else { 12 };
    let length = start[8..begin].iter().rfold(0, |n, &byte| n << 8 | u64::from(byte));
    ensure!(length <= MAX_HEADER, "its header is corrupt");
    let end = begin as u64 + length;
    let header = file.slice(begin as u64..end).context(TRUNCATED)?.read()?;
    let (element, shape, strides) =
        parse(&String::from_utf8_lossy(&header)).context("its header is corrupt")?;
    let data = file.slice(end..file.size()).context(TRUNCATED)?;
    Saved::strided(element, shape, (&data, 0, &strides)).context(TRUNCATED)
}

/// The type, shape and strides in `{'descr': '<i8', 'fortran_order': False, 'shape': (3, 4), }`.
fn parse(header: &str) -> Option<(Element, Vec<usize>, Vec<usize>)> {
    let value = |key| Some(header.rsplit_once(key)?.1.trim_start());
    let lengths = value("'shape':")?.strip_prefix('(')?.split_once(')')?.0.split(',');
    let lengths = lengths.map(str::trim).filter(|length| !length.is_empty());
    let shape: Vec<usize> = lengths.map(|length| length.parse().ok()).collect::<Option<_>>()?;
    let mut fastest_first: Vec<_> = (0..shape.len()).collect();
    match value("'fortran_order':")?.split([',', '}']).next()? {
        "True" => {}
        "False" => fastest_first.reverse(),
        _ => return None,
    }
    let (mut strides, mut stride) = (vec![0; shape.len()], 1usize);
    for axis in fastest_first {
        (strides[axis], stride) = (stride, stride.checked_mul(shape[axis])?);
    }
    let element = match value("'descr':")?.strip_prefix('\'') {
        Some(name) => element(name.split_once('\'')?.0),
        None => Element::other("records with fields"),
    };
    Some((element, shape, strides))
}

fn element(name: &str) -> Element {
    let kind = name.strip_prefix(['<', '|']).and_then(|name| name.split_at_checked(1));
    match kind.map(|(kind, size)| (kind, size.parse())) {
        Some(("i", Ok(size @ (1 | 2 | 4 | 8)))) => Element::Signed(size),
        Some(("u", Ok(size @ (1 | 2 | 4 | 8)))) => Element::Unsigned(size),
        Some(("f", Ok(2))) => Element::Float(Dtype::F16),
        Some(("f", Ok(4))) => Element::Float(Dtype::F32),
        Some(("f", Ok(8))) => Element::F64,
        Some(("U", Ok(characters @ 1..=MAX_CHARACTERS))) => Element::Text(characters),
        Some(("O", _)) => Element::Unusable(
            "holds pickled Python objects; save it with `.astype(int)` or `.astype(str)`".into(),
        ),
        _ => Element::other(format!("{name:?}")),
    }
}
