//! A JSON object whose fields are taken one by one, so that any left over can be refused by name.

use recogem_runtime::{Error, quoted};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub(super) struct Fields {
    /// How errors name the object, with a dot after it. Empty for the body itself.
    path: String,
    left: Map<String, Value>,
}

impl Fields {
    /// Clients send null for what they leave unset.
    pub fn new(mut object: Map<String, Value>) -> Self {
        object.retain(|_, value| !value.is_null());
        Self { path: String::new(), left: object }
    }

    pub fn of(path: String, value: Value) -> Result<Self, Error> {
        match value {
            Value::Object(object) => Ok(Self { path: path + ".", ..Self::new(object) }),
            _ => Err(Error::Invalid(format!("`{path}` must be an object"))),
        }
    }

    /// An error about a field.
    pub fn error(&self, name: &str, why: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("{} {why}", quoted(&format!("{}{name}", self.path))))
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.left.remove(name)
    }

    /// `what` says in words what a `T` is. Serde's own message would repeat the value.
    pub fn take<T: DeserializeOwned>(
        &mut self,
        name: &str,
        what: &str,
    ) -> Result<Option<T>, Error> {
        let taken = self.value(name).map(serde_json::from_value).transpose();
        taken.map_err(|_| self.error(name, format_args!("must be {what}")))
    }

    pub fn flag(&mut self, name: &str) -> Result<Option<bool>, Error> {
        self.take(name, "true or false")
    }

    pub fn count(&mut self, name: &str) -> Result<Option<u32>, Error> {
        self.take(name, "a whole number")
    }

    pub fn object(&mut self, name: &str) -> Result<Self, Error> {
        let value = self.value(name).unwrap_or_else(|| Map::new().into());
        Self::of(format!("{}{name}", self.path), value)
    }

    /// Accepts an unsupported field only if it is turned off: if it is false, is empty, or is one of
    /// `idle`. Any other value is refused, with `why`.
    pub fn idle(&mut self, name: &str, idle: &[Value], why: &str) -> Result<(), Error> {
        let is_idle = match self.value(name) {
            None | Some(Value::Bool(false)) => true,
            Some(Value::String(text)) if text.is_empty() => true,
            Some(Value::Array(list)) if list.is_empty() => true,
            Some(Value::Object(object)) if object.is_empty() => true,
            Some(Value::Number(number)) => idle.iter().any(|idle| idle.as_f64() == number.as_f64()),
            Some(other) => idle.contains(&other),
        };
        is_idle
            .then_some(())
            .ok_or_else(|| self.error(name, format_args!("cannot be honoured: {why}")))
    }

    pub fn finish(self) -> Result<(), Error> {
        self.left.keys().next().map_or(Ok(()), |name| Err(self.error(name, "is not supported")))
    }
}
