//! Stands before the toy, injects one fault, and delivers replies at a known pace.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::hop::{Fault, Hop};
use super::toy::{Asked, Toy};
use crate::wire::{Call, Response, Transport};

#[derive(Clone, Copy, PartialEq)]
pub enum Mishap {
    Refusal,
    LeftEarly,
    LeftMidStream,
    LeftUnstreamed,
}

/// A fault in how a reply is delivered.
#[derive(Clone, Copy, PartialEq)]
pub enum Quirk {
    Buffered,
    /// The last byte of a character is lost.
    BrokenUtf8,
    WorksOnAfter(Mishap),
    /// It ends early if this befalls another request.
    UpsetBy(Mishap),
    /// The connection is lost, now and from now on.
    Dies,
    Hangs,
}

#[derive(Default)]
pub struct History {
    pub previous: Asked,
    pub requests: Vec<Value>,
    open: usize,
    mishaps: Vec<Mishap>,
    dead: bool,
}

#[derive(Clone)]
pub struct Proxy {
    pub toy: Arc<Toy>,
    pub fault: Fault,
    pub slots: Arc<Semaphore>,
    pub first_token: Duration,
    pub next_token: Duration,
    pub history: Arc<Mutex<History>>,
}

impl Proxy {
    pub fn new(fault: Fault) -> Self {
        let (first_token, next_token) = (Duration::from_millis(300), Duration::from_millis(100));
        let (toy, history) = Default::default();
        Self { toy, fault, slots: Semaphore::new(2).into(), first_token, next_token, history }
    }

    pub fn correct() -> Self {
        Self::new(|hop| hop)
    }
}

/// An open request, which notes how far it had come if it is dropped.
struct OpenRequest {
    proxy: Proxy,
    quirk: Option<Quirk>,
    length: Duration,
    if_dropped: Option<Mishap>,
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        let mut history = self.proxy.history.lock().unwrap();
        history.open -= 1;
        history.mishaps.extend(self.if_dropped);
        if self.quirk.is_some() && self.quirk == self.if_dropped.map(Quirk::WorksOnAfter) {
            let (slots, length) = (self.proxy.slots.clone(), self.length);
            tokio::spawn(async move {
                let _slot = slots.acquire().await;
                sleep(length).await;
            });
        }
    }
}

#[async_trait]
impl Transport for Proxy {
    async fn send(&self, call: Call) -> Result<Response, String> {
        let json = call.body.as_ref().and_then(|body| serde_json::from_str(body).ok()).unwrap_or_default();
        let asked = Asked { path: call.path, key: call.key, raw: call.body, json };
        let (mut answer, quirk, earlier) = {
            let mut history = self.history.lock().unwrap();
            history.requests.push(asked.json.clone());
            let (toy, previous) = (self.toy.clone(), std::mem::replace(&mut history.previous, asked.clone()));
            let (others, mishaps) = (history.open, history.mishaps.clone());
            let mut hop =
                Hop { toy, asked, previous, others, mishaps, answer: None, quirk: None, applies: true };
            (self.fault)(&mut hop);
            history.dead |= hop.quirk == Some(Quirk::Dies);
            if history.dead {
                return Err("connection refused".into());
            }
            let answer = hop.answer.unwrap_or_else(|| self.toy.answer(&hop.asked));
            history.open += 1;
            history.mishaps.extend((answer.status == 400).then_some(Mishap::Refusal));
            (answer, hop.quirk, history.mishaps.len())
        };
        let length = self.first_token + self.next_token * answer.tokens.saturating_sub(1) as u32;
        let if_dropped = Some(if answer.is_events { Mishap::LeftEarly } else { Mishap::LeftUnstreamed });
        let mut open_request = OpenRequest { proxy: self.clone(), quirk, length, if_dropped };
        let headers = answer.headers.drain(..).fold(http::HeaderMap::new(), |mut headers, (name, value)| {
            headers.insert(name, value.parse().unwrap());
            headers
        });
        let (proxy, status) = (self.clone(), answer.status);
        let body = async_stream::stream! {
            let (open_request, takes_time) = (&mut open_request, answer.tokens > 0);
            let _slot = if takes_time { proxy.slots.acquire().await.ok() } else { None };
            let is_paced = takes_time && answer.is_events && quirk != Some(Quirk::Buffered);
            if quirk == Some(Quirk::Hangs) {
                std::future::pending::<()>().await;
            } else if takes_time && !is_paced {
                sleep(length).await;
            }
            let mut wait = proxy.first_token;
            for object in answer.objects {
                let choice = &object["choices"][0];
                if is_paced && choice["finish_reason"].is_null() && choice.is_object() && choice["delta"]["role"].is_null() {
                    sleep(std::mem::replace(&mut wait, proxy.next_token)).await;
                    open_request.if_dropped = Some(Mishap::LeftMidStream);
                }
                let upsets = |mishap: &Mishap| quirk == Some(Quirk::UpsetBy(*mishap));
                if proxy.history.lock().unwrap().mishaps[earlier..].iter().any(upsets) {
                    break;
                }
                let text = object.as_str().map_or_else(|| object.to_string(), String::from);
                let mut bytes = Vec::from(if answer.is_events { format!("data: {text}\n\n") } else { text + "\n" });
                bytes.retain(|byte| *byte != 0x82 || quirk != Some(Quirk::BrokenUtf8));
                // Inside a character, where there is one to split.
                let rest = bytes.split_off(bytes.iter().position(|byte| *byte == 0x9a).unwrap_or(1));
                yield Ok(bytes.into());
                yield Ok(rest.into());
            }
            open_request.if_dropped = None;
        };
        Ok(Response { status, headers, body: body.boxed() })
    }
}
