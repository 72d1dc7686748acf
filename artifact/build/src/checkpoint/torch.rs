//! What `torch.save` writes: a zip archive of one pickle and the raw storages that it points into.
//!
//! A tensor's name is its path through the dictionaries, lists and modules that hold it, such as
//! `state_dict.encoder.weight`. A file of one tensor gives that the empty name.

use anyhow::{Context, Result, ensure};
use recogem_contract::Dtype;
use recogem_version::MAX_DOCUMENT;

use super::{
    Saved, Tensors,
    archive::Entries,
    element::Element,
    pickle::{Id, Pickle, Value},
};

const MAX_RANK: usize = 16;
/// Bounds how deep the walk goes, since each level lengthens the name.
const MAX_NAME: usize = 512;
/// A pickle can refer to one value many times, so the walk has a budget for each of its bytes.
const VISITS_PER_BYTE: usize = 4;
/// The attributes in which an `nn.Module` keeps what its state dict has.
const OF_A_MODULE: [&[u8]; 3] = [b"_parameters", b"_buffers", b"_modules"];

pub(super) fn read(entries: Entries) -> Result<Tensors> {
    // The archive has one folder, of any name.
    let below = |path: Vec<u8>| path.splitn(2, |&byte| byte == b'/').last().map(<[u8]>::to_vec);
    let entries: Entries =
        entries.into_iter().filter_map(|(path, file)| Some((below(path)?, file))).collect();
    let pickled = entries.get(&b"data.pkl"[..]).filter(|entry| entry.size() <= MAX_DOCUMENT);
    let pickled = pickled.context("it has no data.pkl")?.read()?;
    if let Some(order) = entries.get(&b"byteorder"[..]) {
        ensure!(order.size() == 6 && order.read()? == "little", "it is not little-endian");
    }
    let (pickle, root) = Pickle::read(&pickled)?;
    let visits = VISITS_PER_BYTE * pickled.len();
    let mut walk =
        Walk { pickle: &pickle, entries, tensors: Tensors::new(), above: Vec::new(), visits };
    walk.visit(root, "", "", false)?;
    Ok(walk.tensors)
}

struct Walk<'a> {
    pickle: &'a Pickle<'a>,
    entries: Entries,
    tensors: Tensors,
    /// The values that hold the one being visited, since an object may refer to its parent.
    above: Vec<Id>,
    /// How many more values may be visited.
    visits: usize,
}

impl Walk<'_> {
    /// `name` leads to the value `id`, and `dict` to the dictionary or the outermost module around it.
    fn visit(&mut self, id: Id, name: &str, dict: &str, in_module: bool) -> Result<()> {
        self.visits = self.visits.checked_sub(1).context("its pickle repeats too much")?;
        let pickle = self.pickle;
        let module = pickle.module(id);
        let is_module = module.is_some();
        let children = match (module, &pickle.values[id]) {
            _ if self.above.contains(&id) || name.len() > MAX_NAME => return Ok(()),
            (Some(members), _) => members,
            (_, Value::Dict(_)) => pickle.members(id).collect(),
            (_, Value::Items(items)) => {
                // A long list of numbers needs no names.
                let is_plain = |id: Id| matches!(pickle.values[id], Value::Int(_) | Value::Other);
                let numbered = items.iter().enumerate().filter(|item| !is_plain(*item.1));
                numbered.map(|(index, &item)| (index.to_string(), item)).collect()
            }
            // An empty OrderedDict is only a call.
            (_, &Value::Call { function, .. })
                if matches!(pickle.values[function], Value::Global(b"collections", _)) =>
            {
                return Ok(());
            }
            (_, Value::Call { .. }) => return self.add(id, name, dict),
            _ => return Ok(()),
        };
        let path = if self.above.is_empty() { String::new() } else { format!("{name}.") };
        self.above.push(id);
        for (key, child) in children {
            let dict = if in_module { dict } else { &path };
            self.visit(child, &format!("{path}{key}"), dict, is_module)?;
        }
        self.above.pop();
        Ok(())
    }

    fn add(&mut self, id: Id, name: &str, dict: &str) -> Result<()> {
        let mut saved = match self.pickle.view(id) {
            _ if self.tensors.contains_key(name) => Saved::unusable("is saved twice"),
            // Such as a sparse or quantized tensor.
            None => Saved::unusable("is not saved as a plain tensor"),
            Some(View { element, key, offset, shape, strides }) => {
                let storage = self.entries.get(&[b"data/", key].concat());
                let storage = storage.context("its data is missing");
                let saved =
                    storage.and_then(|s| Saved::strided(element, shape, (s, offset, &strides)));
                saved.with_context(|| format!("tensor `{name}`"))?
            }
        };
        saved.dict = dict.into();
        self.tensors.insert(name.into(), saved);
        Ok(())
    }
}

/// Where a tensor's values lie in a storage, counted in values.
struct View<'a> {
    element: Element,
    key: &'a [u8],
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// From the name of a storage's class, or of a `torch.dtype`.
pub(super) fn element(name: &[u8]) -> Element {
    match name {
        b"FloatStorage" | b"float32" => Element::Float(Dtype::F32),
        b"HalfStorage" | b"float16" => Element::Float(Dtype::F16),
        b"BFloat16Storage" | b"bfloat16" => Element::Float(Dtype::Bf16),
        b"DoubleStorage" | b"float64" => Element::F64,
        b"float8_e4m3fn" => Element::E4M3,
        b"float8_e5m2" => Element::E5M2,
        b"float8_e8m0fnu" => Element::E8M0,
        b"LongStorage" | b"int64" => Element::Signed(8),
        b"IntStorage" | b"int32" => Element::Signed(4),
        b"ShortStorage" | b"int16" => Element::Signed(2),
        b"CharStorage" | b"int8" => Element::Signed(1),
        b"uint64" => Element::Unsigned(8),
        b"uint32" => Element::Unsigned(4),
        b"uint16" => Element::Unsigned(2),
        b"ByteStorage" | b"uint8" => Element::Unsigned(1),
        other => Element::other(String::from_utf8_lossy(other)),
    }
}

impl<'a> Pickle<'a> {
    /// The view that a call to one of torch's tensor constructors describes.
    fn view(&self, id: Id) -> Option<View<'a>> {
        let (mut function, mut arguments) = self.call(id)?;
        if let (b"_rebuild_parameter" | b"_rebuild_parameter_with_state", &[data, ..]) =
            (function, arguments)
        {
            (function, arguments) = self.call(data)?;
        }
        // A tensor with attributes. A subclass may mean something else by its values.
        if let (b"_rebuild_from_type_v2", &[inner, class, given, ..]) = (function, arguments)
            && self.of_torch(class)? == b"Tensor"
        {
            (function, arguments) = (self.of_torch(inner)?, self.items(given)?);
        }
        let &[storage, offset, shape, strides, ..] = arguments else { return None };
        let &[_, class, key, ..] = self.items(storage)? else { return None };
        let element = element(self.of_torch(match function {
            b"_rebuild_tensor_v2" => class,
            b"_rebuild_tensor_v3" => *arguments.get(6)?,
            _ => return None,
        })?);
        let sizes = |id| {
            let sizes = self.items(id).filter(|sizes| sizes.len() <= MAX_RANK)?;
            sizes.iter().map(|&id| self.size(id)).collect::<Option<Vec<_>>>()
        };
        let (shape, strides) = (sizes(shape)?, sizes(strides)?);
        let (key, offset) = (self.text(key)?, self.size(offset)?);
        (shape.len() == strides.len()).then_some(View { element, key, offset, shape, strides })
    }

    /// The parameters, buffers and children of an `nn.Module` that was saved whole.
    fn module(&self, id: Id) -> Option<Vec<(String, Id)>> {
        let Value::Call { state: Some(state), .. } = self.values[id] else { return None };
        let Value::Dict(attributes) = &self.values[state] else { return None };
        let is_kept = |key| self.text(key).is_some_and(|key| OF_A_MODULE.contains(&key));
        let kept = attributes.as_chunks().0.iter().filter(|[key, _]| is_kept(*key));
        let kept: Vec<_> = kept.map(|&[_, dict]| dict).collect();
        (kept.len() == OF_A_MODULE.len())
            .then(|| kept.into_iter().flat_map(|dict| self.members(dict)).collect())
    }

    /// A dictionary's values under keys that are text or integers.
    fn members(&self, id: Id) -> impl Iterator<Item = (String, Id)> {
        let items = if let Value::Dict(items) = &self.values[id] { &items[..] } else { &[] };
        items.as_chunks().0.iter().filter_map(|&[key, value]| match self.values[key] {
            Value::Text(key) if key.len() <= MAX_NAME => {
                Some((String::from_utf8_lossy(key).into(), value))
            }
            Value::Int(key) => Some((key.to_string(), value)),
            _ => None,
        })
    }

    /// The name and the arguments of a call to one of torch's functions.
    fn call(&self, id: Id) -> Option<(&'a [u8], &[Id])> {
        let Value::Call { function, arguments, .. } = self.values[id] else { return None };
        self.of_torch(function).zip(self.items(arguments))
    }

    fn of_torch(&self, id: Id) -> Option<&'a [u8]> {
        match self.values[id] {
            Value::Global(b"torch" | b"torch._utils" | b"torch._tensor", name) => Some(name),
            _ => None,
        }
    }

    fn items(&self, id: Id) -> Option<&[Id]> {
        if let Value::Items(items) = &self.values[id] { Some(items) } else { None }
    }

    fn text(&self, id: Id) -> Option<&'a [u8]> {
        if let Value::Text(text) = self.values[id] { Some(text) } else { None }
    }

    fn size(&self, id: Id) -> Option<usize> {
        if let Value::Int(size) = self.values[id] { size.try_into().ok() } else { None }
    }
}
