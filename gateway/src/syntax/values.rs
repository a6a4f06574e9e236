//! Values of the config that need more than a type.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use roundhouse_adapt::Defaults;
use roundhouse_api::SamplingOverrides;
use schemars::JsonSchema;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// A string in which each `${NAME}` is replaced from the environment.
#[derive(Clone, Default, Deserialize, JsonSchema, PartialEq)]
#[serde(try_from = "String")]
#[schemars(description = "")]
pub struct Text(pub String);

impl TryFrom<String> for Text {
    type Error = String;

    fn try_from(written: String) -> Result<Self, String> {
        let mut pieces = written.split("${");
        let mut text = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (name, rest) = piece.split_once('}').ok_or("a `${` is not closed")?;
            text +=
                &std::env::var(name).map_err(|_| format!("the environment variable `{name}` is not set"))?;
            text += rest;
        }
        // A value that came from a file often ends in a line break.
        let text = text.trim();
        if text.is_empty() { Err("the value is empty".into()) } else { Ok(Self(text.to_owned())) }
    }
}

/// Reads a [`Text`] as whatever it spells.
pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: std::fmt::Display>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    Text::deserialize(input)?.0.parse().map(Some).map_err(D::Error::custom)
}

/// An address and a port to listen on
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "Text")]
pub struct Address(pub SocketAddr);

impl Default for Address {
    fn default() -> Self {
        Self((Ipv4Addr::LOCALHOST, 8000).into())
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = text.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
        found
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not an address and a port, such as 127.0.0.1:8000"))
    }
}

impl TryFrom<Text> for Address {
    type Error = String;

    fn try_from(text: Text) -> Result<Self, String> {
        text.0.parse()
    }
}

/// A model's `defaults`: "model", or a table of sampling values.
pub fn defaults<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Defaults>, D::Error> {
    match toml::Value::deserialize(input)? {
        toml::Value::String(word) if word.eq_ignore_ascii_case("model") => Ok(Some(Defaults::Model)),
        table @ toml::Value::Table(_) => {
            let given =
                SamplingOverrides::deserialize(table).map_err(|error| D::Error::custom(error.message()))?;
            Ok(Some(Defaults::Given(given.validate().map_err(D::Error::custom)?)))
        }
        _ => Err(D::Error::custom("`defaults` must be \"model\", or a table such as { temperature = 0.7 }")),
    }
}
