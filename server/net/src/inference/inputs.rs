//! From a call's tensors and parameters to one request for each row.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use recogem_api::{
    Named,
    v1::{Column, Items, RecommendRequest, Slot, Vector},
};
use recogem_runtime::{
    Error,
    memory::{NAME, VALUE, of_json},
    quoted, require,
};
use serde_json::Value;

use super::tensor::{Data, Tensor};
use crate::{
    limits::{MAX_FILTER_TEXT, MAX_LIST, MAX_MANY, MAX_TENSORS, MAX_USER},
    memory::Reservation,
};

/// Each may come as a parameter, or as a tensor of one value.
const SETTINGS: [&str; 8] =
    ["top_k", "beam", "min_epoch", "user", "exclude_history", "seed", "profile", "logprobs"];

pub(super) struct Rows {
    /// At least one, and all with the same settings.
    pub requests: Vec<RecommendRequest>,
    pub timeout: Option<Duration>,
}

pub(super) fn rows(
    tensors: Vec<Tensor>,
    mut parameters: BTreeMap<String, Value>,
    memory: &Reservation,
) -> Result<Rows, Error> {
    require!(tensors.len() <= MAX_TENSORS, "a call is past the limit of {MAX_TENSORS} inputs");
    let (mut lists, mut names) = (Vec::new(), HashSet::new());
    for tensor in tensors {
        let name = tensor.name.clone();
        require!(
            names.insert(name.clone()) && !parameters.contains_key(&name),
            "{} is given twice",
            quoted(&name)
        );
        if SETTINGS.contains(&&*name) {
            require!(tensor.data.len() == 1, "input `{name}` takes one value for the whole call");
            parameters
                .insert(name, serde_json::to_value(&tensor.data).unwrap_or_default()[0].take());
        } else {
            lists.push(tensor);
        }
    }
    require!(
        !lists.is_empty(),
        "give the input `history`, `input_ids` or `prompt`, or inputs named PATHWAY.FIELD"
    );
    let count = height(&lists[0]);
    require!((1..=MAX_MANY).contains(&count), "a call takes from 1 to {MAX_MANY} rows");
    let filter = parameters.get("filter").and_then(Value::as_str).unwrap_or_default();
    memory.reserve_parsed(count * of_json(filter.as_bytes()))?;
    memory
        .reserve_parsed(lists.iter().map(|tensor| count * NAME + memory_of_rows(tensor)).sum())?;
    let (template, timeout) = settings(parameters)?;
    let mut requests = vec![template; count];

    // The mask goes last, since it is checked against `input_ids`.
    lists.sort_by_key(|tensor| tensor.name == "attention_mask");
    for tensor in &lists {
        let mut fill = || {
            require!(
                height(tensor) == count,
                "it has {} rows, but another input has {count}",
                height(tensor)
            );
            requests
                .iter_mut()
                .enumerate()
                .try_for_each(|(row, request)| fill(request, tensor, row))
        };
        fill().map_err(|error| error.within(format_args!("input {}", quoted(&tensor.name))))?;
    }
    Ok(Rows { requests, timeout })
}

pub(super) fn settings(
    parameters: BTreeMap<String, Value>,
) -> Result<(RecommendRequest, Option<Duration>), Error> {
    let (mut request, mut timeout) = (RecommendRequest::default(), None);
    for (name, value) in parameters {
        let number = || {
            value.as_u64().ok_or_else(|| Error::Invalid(format!("`{name}` must be a whole number")))
        };
        let small = || number().map(|number| Some(number.try_into().unwrap_or(u32::MAX)));
        let text =
            || value.as_str().ok_or_else(|| Error::Invalid(format!("`{name}` must be text")));
        let truth = || {
            let truth = value.as_bool().or(value.as_u64().filter(|&n| n < 2).map(|n| n == 1));
            truth.ok_or_else(|| Error::Invalid(format!("`{name}` must be true or false")))
        };
        match &*name {
            "seed" => request.seed = Some(number()?),
            "profile" => request.profile = text()?.into(),
            "filter" => set_filter(&mut request, text()?)?,
            "exclude_history" => request.exclude_history = Some(truth()?),
            "logprobs" => request.logprobs = truth()?,
            "top_k" => request.top_k = small()?,
            "beam" => request.beam = small()?,
            "min_epoch" => request.min_epoch = number()?,
            "user" => {
                request.user = value
                    .as_str()
                    .map_or_else(|| number().map(|id| id.to_string()), |id| Ok(id.into()))?
            }
            "timeout" => {
                timeout = Some(Duration::from_micros(number()?)).filter(|time| !time.is_zero())
            }
            _ => return Err(unsupported(&name)),
        }
    }
    // Checked before each row gets a copy.
    require!(request.user.len() <= MAX_USER, "`user` is past the limit of {MAX_USER} bytes");
    require!(request.profile.len() <= MAX_USER, "`profile` is longer than any profile's name");
    Ok((request, timeout))
}

/// The protocol has no objects, so a filter comes as the text of its JSON. Empty text is none.
fn set_filter(request: &mut RecommendRequest, json: &str) -> Result<(), Error> {
    require!(
        json.len() <= MAX_FILTER_TEXT,
        "`filter` is past the limit of {MAX_FILTER_TEXT} bytes"
    );
    if !json.is_empty() {
        request.set_filter(
            recogem_runtime::json::parse(json.as_bytes()).map_err(|e| e.within("filter"))?,
        );
    }
    Ok(())
}

/// Slots also come as the text of their JSON.
fn slots(json: &str) -> Result<BTreeMap<String, Slot>, Error> {
    let json = if json.is_empty() { "{}" } else { json };
    Ok(recogem_runtime::json::parse::<Named<Slot>>(json.as_bytes())?.0)
}

pub(super) fn unsupported(parameter: &str) -> Error {
    Error::Invalid(format!("the parameter {} is not supported", quoted(parameter)))
}

/// How many rows a tensor has. One row needs no dimension of its own.
fn height(tensor: &Tensor) -> usize {
    let row_rank = match tensor.data {
        _ if matches!(&*tensor.name, "prompt" | "filter" | "slots") => 0,
        Data::Floats(_) => 2,
        _ => 1,
    };
    if tensor.shape.len() > row_rank { tensor.shape[0] } else { 1 }
}

/// About what [`fill`] allocates for all of a tensor's values.
fn memory_of_rows(Tensor { name, shape, data }: &Tensor) -> usize {
    match (&**name, data) {
        ("filter" | "slots", Data::Texts(texts)) => {
            texts.iter().map(|t| of_json(t.as_bytes())).sum()
        }
        ("history" | "exclude" | "candidates", _) | (_, Data::Texts(_)) => data.len() * VALUE,
        (_, Data::Integers(ids)) => ids.len() * size_of::<u64>(),
        (_, Data::Floats(values)) => {
            size_of_val(&values[..]) + values.len() / shape[shape.len() - 1].max(1) * VALUE
        }
    }
}

fn fill(request: &mut RecommendRequest, tensor: &Tensor, row: usize) -> Result<(), Error> {
    let len = tensor.data.len() / height(tensor);
    let row = row * len..(row + 1) * len;
    let floats = matches!(tensor.data, Data::Floats(_));
    require!(floats || tensor.shape.len() < 3, "it has too many dimensions");
    require!(floats || len <= MAX_LIST, "a row is past the limit of {MAX_LIST} values");
    // Short rows are padded with negative numbers or empty texts.
    let items = || match &tensor.data {
        Data::Integers(ids) => {
            Ok(ids[row.clone()].iter().filter(|&&id| id >= 0).map(i128::to_string).collect())
        }
        Data::Texts(ids) => {
            Ok(ids[row.clone()].iter().filter(|id| !id.is_empty()).cloned().collect())
        }
        Data::Floats(_) => Err(Error::Invalid("item IDs are BYTES or integers".into())),
    };
    match (&*tensor.name, &tensor.data) {
        ("history", _) => request.history = items()?,
        ("exclude", _) => request.exclude = items()?,
        ("candidates", _) => request.candidates = Some(Items { items: items()? }),
        ("slots", Data::Texts(texts)) if len == 1 => request.slots = slots(&texts[row.start])?,
        ("prompt", Data::Texts(texts)) if len == 1 => {
            request.prompt = Some(texts[row.start].clone())
        }
        ("filter", Data::Texts(texts)) if len == 1 => set_filter(request, &texts[row.start])?,
        ("prefix", Data::Integers(codes)) => request.prefix = unpadded(&codes[row]),
        ("input_ids", Data::Integers(ids)) => {
            request.input_ids = unpadded(&ids[row]);
            require!(!request.input_ids.is_empty(), "each row needs at least one token");
        }
        ("attention_mask", Data::Integers(mask)) => {
            require!(
                len == request.input_ids.len(),
                "it needs `input_ids` of the same shape, with no negative value"
            );
            let flag = |&flag: &i128| flag.try_into().unwrap_or(u32::MAX);
            request.attention_mask = mask[row].iter().map(flag).collect();
        }
        ("prompt" | "filter" | "slots", _) => {
            return Err(Error::Invalid("it takes one BYTES value for each row".into()));
        }
        ("input_ids" | "attention_mask" | "prefix", _) => {
            return Err(Error::Invalid("it takes integers".into()));
        }
        (name, data) => {
            let unknown =
                || Error::Invalid("there is no such input; the model's metadata lists them".into());
            let (pathway, field) =
                name.rsplit_once('.').filter(|_| name.len() <= 256).ok_or_else(unknown)?;
            let mut column = Column::default();
            match data {
                Data::Integers(ids) => {
                    column.ids =
                        ids[row].iter().map(|&id| id.try_into().unwrap_or(u64::MAX)).collect()
                }
                Data::Texts(ids) => column.items = ids[row].to_vec(),
                Data::Floats(values) => {
                    require!(tensor.shape.len() > 1, "numbers take the shape [events, width]");
                    let vectors = values[row].chunks(tensor.shape[tensor.shape.len() - 1].max(1));
                    column.vectors =
                        vectors.map(|values| Vector { values: values.into() }).collect();
                }
            }
            request.features.entry(pathway.into()).or_default().fields.insert(field.into(), column);
        }
    }
    Ok(())
}

pub(super) fn unpadded(values: &[i128]) -> Vec<u32> {
    values
        .iter()
        .filter(|&&value| value >= 0)
        .map(|&value| value.try_into().unwrap_or(u32::MAX))
        .collect()
}
