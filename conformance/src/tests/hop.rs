//! One request's way through the proxy. A fault is a chain of conditions, and then of changes.

use std::sync::Arc;

use serde_json::{Value, json};

use super::proxy::{Mishap, Quirk};
use super::toy::{Answer, Asked, Toy};
use crate::wire::{CHAT, COMPLETIONS, text};

pub type Fault = fn(&mut Hop) -> &mut Hop;

pub struct Hop {
    pub toy: Arc<Toy>,
    pub asked: Asked,
    /// The request before this one, as the client sent it.
    pub previous: Asked,
    /// How many other requests are open.
    pub others: usize,
    pub mishaps: Vec<Mishap>,
    pub answer: Option<Answer>,
    pub quirk: Option<Quirk>,
    /// Whether every condition so far holds.
    pub applies: bool,
}

impl Hop {
    pub fn only(&mut self, holds: impl FnOnce(&Self) -> bool) -> &mut Self {
        self.applies = self.applies && holds(self);
        self
    }

    pub fn when(&mut self, holds: impl FnOnce(&Value) -> bool) -> &mut Self {
        self.only(|hop| holds(&hop.asked.json))
    }

    pub fn at(&mut self, path: &str) -> &mut Self {
        self.only(|hop| hop.asked.path == path)
    }

    pub fn chat(&mut self) -> &mut Self {
        self.at(CHAT)
    }

    pub fn raw(&mut self) -> &mut Self {
        self.at(COMPLETIONS)
    }

    pub fn streamed(&mut self) -> &mut Self {
        self.is("stream", true)
    }

    pub fn whole(&mut self) -> &mut Self {
        self.when(|body| body["stream"] != true)
    }

    pub fn has(&mut self, field: &str) -> &mut Self {
        self.when(|body| !body[field].is_null())
    }

    pub fn is(&mut self, field: &str, value: impl Into<Value>) -> &mut Self {
        self.when(|body| body[field] == value.into())
    }

    pub fn mentions(&mut self, words: &str) -> &mut Self {
        self.only(|hop| hop.asked.raw.as_ref().is_some_and(|raw| raw.contains(words)))
    }

    /// Forwards the request, and goes on only if the reply has `value` at `pointer`.
    pub fn came(&mut self, pointer: &str, value: impl Into<Value>) -> &mut Self {
        let value = value.into();
        self.reply(|_| ()).only(|hop| {
            hop.answer
                .iter()
                .flat_map(|answer| &answer.objects)
                .any(|object| object.pointer(pointer) == Some(&value))
        })
    }

    pub fn gave(&mut self, status: u16) -> &mut Self {
        self.reply(|_| ()).only(|hop| hop.answer.as_ref().is_some_and(|answer| answer.status == status))
    }

    pub fn then(&mut self, change: impl FnOnce(&mut Self)) -> &mut Self {
        if self.applies {
            change(self);
        }
        self
    }

    pub fn request(&mut self, change: impl FnOnce(&mut Value)) -> &mut Self {
        self.when(Value::is_object).then(|hop| change(&mut hop.asked.json))
    }

    pub fn set(&mut self, field: &str, value: impl Into<Value>) -> &mut Self {
        self.request(|body| body[field] = value.into())
    }

    pub fn ignore(&mut self, field: &str) -> &mut Self {
        self.set(field, Value::Null)
    }

    pub fn assume(&mut self, field: &str, value: impl Into<Value>) -> &mut Self {
        self.is(field, Value::Null).set(field, value)
    }

    pub fn messages(&mut self, change: impl FnOnce(&mut Vec<Value>)) -> &mut Self {
        self.request(|body| {
            body.get_mut("messages").and_then(Value::as_array_mut).map(change).unwrap_or_default()
        })
    }

    /// Changes the content of each message of a role.
    pub fn content(&mut self, role: &str, change: impl Fn(&mut Value)) -> &mut Self {
        self.messages(|all| {
            all.iter_mut().filter(|one| one["role"] == role).for_each(|one| change(&mut one["content"]))
        })
    }

    /// Serves a good request in place of this one.
    pub fn overlook(&mut self) -> &mut Self {
        self.then(|hop| {
            let good = json!({"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "input": "Hi", "max_tokens": 1});
            (hop.asked.json, hop.asked.raw, hop.answer) = (good, Some(String::new()), None);
        })
    }

    pub fn refuse(&mut self, status: u16) -> &mut Self {
        self.then(|hop| hop.answer = Some(Answer::error(status, "no")))
    }

    pub fn quirk(&mut self, quirk: Quirk) -> &mut Self {
        self.then(|hop| hop.quirk = Some(quirk))
    }

    pub fn reply(&mut self, change: impl FnOnce(&mut Answer)) -> &mut Self {
        self.then(|hop| change(hop.answer.get_or_insert_with(|| hop.toy.answer(&hop.asked))))
    }

    pub fn objects(&mut self, change: impl FnOnce(&mut Vec<Value>)) -> &mut Self {
        self.gave(200).reply(|answer| change(&mut answer.objects))
    }

    pub fn header(&mut self, name: &'static str, value: &str) -> &mut Self {
        self.reply(|answer| answer.headers.push((name, value.into())))
    }

    /// Changes what is at `pointer`, in the reply or in each chunk that has it.
    pub fn edit(&mut self, pointer: &str, change: impl FnMut(&mut Value)) -> &mut Self {
        self.reply(|answer| {
            answer.objects.iter_mut().filter_map(|object| object.pointer_mut(pointer)).for_each(change)
        })
    }

    pub fn put(&mut self, pointer: &str, value: impl Into<Value>) -> &mut Self {
        let value = value.into();
        self.edit(pointer, |old| *old = value.clone())
    }

    pub fn remove(&mut self, pointer: &str) -> &mut Self {
        let (parent, name) = pointer.rsplit_once('/').unwrap();
        self.edit(parent, |parent| match parent {
            Value::Array(list) => list.truncate(name.parse().unwrap()),
            _ => drop(parent.as_object_mut().map(|fields| fields.shift_remove(name))),
        })
    }

    pub fn add(&mut self, pointer: &str, amount: f64) -> &mut Self {
        self.edit(pointer, |old| {
            *old = old.as_u64().map_or(json!(old.as_f64().map(|old| old + amount)), |old| {
                json!((old as f64 + amount) as u64)
            })
        })
    }

    pub fn reword(&mut self, pointer: &str, change: impl Fn(&str) -> String) -> &mut Self {
        self.edit(pointer, |old| *old = change(text(old)).into())
    }

    pub fn list(&mut self, pointer: &str, change: impl Fn(&mut Vec<Value>)) -> &mut Self {
        self.edit(pointer, |list| list.as_array_mut().map(&change).unwrap_or_default())
    }
}
