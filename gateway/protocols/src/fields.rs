//! Reads a JSON request field by field. Each error names its parameter and the allowed values, `null`
//! means absent, and whatever is not read is reported.

use std::ops::RangeInclusive;

use roundhouse_api::Error;
use serde_json::{Map, Value};

/// Among so few fields, comparing names is quicker than hashing one.
const FEW: usize = 16;

/// A value, and its path in the request.
pub(crate) struct Field {
    pub(crate) path: String,
    pub(crate) value: Value,
}

/// An object that is being read.
pub(crate) struct Fields {
    /// With a trailing dot, unless this is the request itself.
    prefix: String,
    map: Map<String, Value>,
    known: Vec<&'static str>,
}

/// A field that nobody asked for.
pub(crate) struct UnknownField {
    pub(crate) field: Field,
    /// The nearest known name, for the first few.
    pub(crate) nearest: Option<&'static str>,
}

impl Fields {
    pub(crate) fn root(map: Map<String, Value>) -> Self {
        Self { prefix: String::new(), map, known: Vec::with_capacity(64) }
    }

    pub(crate) fn take(&mut self, name: &'static str) -> Option<Field> {
        self.known.push(name);
        // The entry stays, emptied, so that the rest keep their order.
        let found = match self.map.len() {
            ..=FEW => self.map.iter_mut().find(|(key, _)| *key == name).map(|(_, value)| value),
            _ => self.map.get_mut(name),
        };
        let value = found.map(Value::take).filter(|value| !value.is_null())?;
        Some(Field { path: [&self.prefix, name].concat(), value })
    }

    pub(crate) fn peek(&self, name: &str) -> Option<&Value> {
        self.map.get(name).filter(|value| !value.is_null())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.peek(name).is_some()
    }

    /// Even as `null`.
    pub(crate) fn spells(&self, name: &str) -> bool {
        self.map.contains_key(name)
    }

    pub(crate) fn require(&mut self, name: &'static str) -> Result<Field, Error> {
        self.take(name).ok_or_else(|| Error::invalid(&format!("{}{name}", self.prefix), "is required"))
    }

    /// Reads a field with `read`, if it is there.
    pub(crate) fn get<T>(
        &mut self,
        name: &'static str,
        read: impl FnOnce(Field) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        self.take(name).map(read).transpose()
    }

    pub(crate) fn flag(&mut self, name: &'static str) -> Result<bool, Error> {
        Ok(self.get(name, Field::boolean)?.unwrap_or(false))
    }

    /// A string, or an empty one.
    pub(crate) fn text(&mut self, name: &'static str) -> Result<String, Error> {
        Ok(self.get(name, Field::string)?.unwrap_or_default())
    }

    pub(crate) fn count(&mut self, name: &'static str, least: i64) -> Result<Option<usize>, Error> {
        self.get(name, |field| Ok(field.integer(least..=i64::MAX)? as usize))
    }

    /// Refuses a known field that cannot be honoured, unless its value is `harmless`.
    pub(crate) fn refuse(
        &mut self,
        name: &'static str,
        harmless: &[Value],
        reason: &str,
    ) -> Result<(), Error> {
        let mut field = self.take(name);
        if let Some(Field { value: Value::Object(map), .. }) = &mut field {
            map.retain(|_, value| !value.is_null());
        }
        match field.filter(|field| !harmless.contains(&field.value)) {
            Some(field) => Err(Error::unsupported(&field.path, reason)),
            None => Ok(()),
        }
    }

    pub(crate) fn finish(self, unknown: &mut Vec<UnknownField>) {
        for (name, value) in self.map.into_iter().filter(|(_, value)| !value.is_null()) {
            let distance = |known: &&str| strsim::damerau_levenshtein(&name.to_lowercase(), known);
            let worth_it = unknown.len() < 64 && name.len() < 64;
            let nearest = if worth_it { self.known.iter().copied().min_by_key(distance) } else { None };
            unknown.push(UnknownField {
                field: Field { path: format!("{}{name}", self.prefix), value },
                nearest,
            });
        }
    }
}

impl Field {
    /// `expected` goes on from "must be".
    pub(crate) fn wrong(&self, expected: impl std::fmt::Display) -> Error {
        Error::invalid(&self.path, format!("must be {expected}"))
    }

    pub(crate) fn boolean(self) -> Result<bool, Error> {
        self.value.as_bool().ok_or_else(|| self.wrong("true or false"))
    }

    pub(crate) fn string(self) -> Result<String, Error> {
        match self.value {
            Value::String(text) => Ok(text),
            _ => Err(self.wrong("a string")),
        }
    }

    pub(crate) fn one_of<T: Copy>(self, allowed: &[(&str, T)]) -> Result<T, Error> {
        let found = allowed.iter().find(|(name, _)| self.value == *name).map(|(_, meaning)| *meaning);
        found.ok_or_else(|| {
            self.wrong(format!("one of {}", Vec::from_iter(allowed.iter().map(|(name, _)| *name)).join(", ")))
        })
    }

    pub(crate) fn number(self, range: RangeInclusive<f64>) -> Result<f64, Error> {
        let number = self.value.as_f64().filter(|number| range.contains(number));
        number.ok_or_else(|| self.wrong(format!("a number from {} to {}", range.start(), range.end())))
    }

    /// `3.0` counts, as it does in JSON Schema.
    pub(crate) fn integer(self, range: RangeInclusive<i64>) -> Result<i64, Error> {
        let whole = || self.value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
        self.value.as_i64().or_else(whole).filter(|integer| range.contains(integer)).ok_or_else(
            || match range.into_inner() {
                (least, i64::MAX) => self.wrong(format!("an integer of at least {least}")),
                (least, most) => self.wrong(format!("an integer from {least} to {most}")),
            },
        )
    }

    pub(crate) fn token_id(self) -> Result<u32, Error> {
        Ok(self.integer(0..=u32::MAX.into())? as u32)
    }

    pub(crate) fn token_ids(self, range: RangeInclusive<usize>) -> Result<Vec<u32>, Error> {
        // Naming each item takes far longer than reading it, and only an error needs the name.
        let items = self.value.as_array().filter(|items| range.contains(&items.len()));
        match items.and_then(|items| items.iter().map(|item| item.as_u64()?.try_into().ok()).collect()) {
            Some(ids) => Ok(ids),
            None => self.list(range, Self::token_id),
        }
    }

    /// Reads each item of a list whose length is in `range`.
    pub(crate) fn list<T>(
        self,
        range: RangeInclusive<usize>,
        mut read: impl FnMut(Field) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        match self.value {
            Value::Array(items) if range.contains(&items.len()) => {
                let field = |(index, value)| Field { path: format!("{}[{index}]", self.path), value };
                items.into_iter().enumerate().map(field).map(&mut read).collect()
            }
            _ => Err(self.wrong(format!("a list of {} to {} items", range.start(), range.end()))),
        }
    }

    pub(crate) fn map(self) -> Result<Map<String, Value>, Error> {
        match self.value {
            Value::Object(map) => Ok(map),
            _ => Err(self.wrong("an object")),
        }
    }

    pub(crate) fn object(self) -> Result<Fields, Error> {
        Ok(Fields { prefix: [&self.path, "."].concat(), map: self.map()?, known: Vec::new() })
    }
}
