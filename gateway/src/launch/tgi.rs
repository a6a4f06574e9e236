//! The flags and variables of TGI's launcher. Each is honoured, reported as having no effect, or refused.

use std::collections::HashMap;
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use toml::Spanned;

use crate::config::{Config, ModelEntry};
#[cfg(feature = "native")]
use crate::drivers::{MAX_STEP_TOKENS, NativeSettings};
use crate::syntax::{Address, Text};

/// What one of the flags of TGI's launcher does here.
enum Effect {
    /// Read by name, before there is a config.
    Early,
    /// Stands for this flag of the engine's.
    #[cfg_attr(not(feature = "native"), expect(dead_code))]
    Engine(&'static str),
    Sets(fn(&mut Config, &str) -> Result<()>),
    None(&'static str),
    Refused(&'static str),
}

use Effect::{Early, Engine, Refused, Sets};

const ONE_DEVICE: Effect = Effect::None("the engine runs on one device");
const BUDGET: Effect = Effect::None("each step has one budget of tokens, for prompts and outputs alike");
const NO_WATERMARK: Effect = Effect::None("a request for a watermark is refused");
const CHOSEN: Effect = Effect::None("the engine chooses its own kernels and graphs");
const NO_GRPC: Effect = Effect::None("spans go by HTTP, not gRPC; set `traces` in a config file");
const ROPE: Effect = Refused("put `rope_scaling` in the model's config.json");
const TUNNEL: Effect = Refused("there is no tunnel; run one beside the server");

/// In the order in which they are applied.
const SETTINGS: &[(&str, Effect)] = &[
    ("model-id", Early),
    ("revision", Early),
    ("huggingface-hub-cache", Early),
    ("lora-adapters", Early),
    ("log-level", Early),
    ("json-output", Early),
    ("hostname", Sets(listen_on)),
    ("port", Sets(|config, port| read(port, |port| config.listen.0.set_port(port)))),
    ("prometheus-port", Sets(serve_metrics)),
    ("api-key", Sets(|config, key| read(key, |key| config.add_tenant("default", key)))),
    ("cors-allow-origin", Sets(allow_origins)),
    ("payload-limit", Sets(|config, bytes| read(bytes, |it| config.max_body_bytes = it))),
    ("graceful-termination-timeout", Sets(|config, seconds| read(seconds, |it| config.drain_seconds = it))),
    (
        "max-concurrent-requests",
        Sets(|config, most| read(most, |it| config.tgi.max_concurrent_requests = Some(it))),
    ),
    ("max-best-of", Sets(|config, most| read(most, |it| config.tgi.max_best_of = Some(it)))),
    ("max-stop-sequences", Sets(|config, most| read(most, |it| config.tgi.max_stop_sequences = Some(it)))),
    ("max-top-n-tokens", Sets(|config, most| read(most, |it| config.tgi.max_top_n_tokens = Some(it)))),
    ("max-input-length", Sets(limit_input)),
    ("max-input-tokens", Sets(limit_input)),
    (
        "max-total-tokens",
        Sets(|config, most| each_model(config, most.parse()?, |model| &mut model.max_total_tokens)),
    ),
    ("max-batch-prefill-tokens", Engine("step-tokens")),
    ("max-batch-total-tokens", Engine("kv-cache-tokens")),
    ("max-batch-size", Engine("max-running")),
    ("quantize", Engine("quantize")),
    ("speculate", Engine("speculate")),
    ("otlp-endpoint", NO_GRPC),
    ("otlp-service-name", NO_GRPC),
    ("sharded", ONE_DEVICE),
    ("num-shard", ONE_DEVICE),
    ("shard-uds-path", ONE_DEVICE),
    ("master-addr", ONE_DEVICE),
    ("master-port", ONE_DEVICE),
    ("waiting-served-ratio", BUDGET),
    ("max-waiting-tokens", BUDGET),
    ("watermark-gamma", NO_WATERMARK),
    ("watermark-delta", NO_WATERMARK),
    ("cuda-graphs", CHOSEN),
    ("disable-custom-kernels", CHOSEN),
    ("attention", CHOSEN),
    ("dtype", Effect::None("the stored weights and the device decide the precision")),
    ("kv-cache-dtype", Effect::None("for an 8-bit cache, pass --kv-cache-type q8")),
    ("cuda-memory-fraction", Effect::None("to leave memory free, pass --max-batch-total-tokens")),
    ("trust-remote-code", Effect::None("no code of a model's is ever run")),
    ("validation-workers", Effect::None("prompts are tokenized on all cores")),
    ("max-client-batch-size", Effect::None("a request may have 512 prompts")),
    ("prefix-caching", Effect::None("prefixes are always cached")),
    ("enable-prefill-logprobs", Effect::None("a prompt's logprobs can always be had")),
    ("disable-grammar-support", Effect::None("grammars cost nothing until one is sent")),
    ("usage-stats", Effect::None("none are sent")),
    ("env", Effect::None("`roundhouse doctor` describes this machine")),
    ("rope-scaling", ROPE),
    ("rope-factor", ROPE),
    ("tokenizer-config-path", Refused("give the model a `chat_template` in a config file")),
    ("weights-cache-override", Refused("give the folder of the weights as --model-id")),
    ("ngrok", TUNNEL),
    ("ngrok-authtoken", TUNNEL),
    ("ngrok-edge", TUNNEL),
];

/// Flags that take no value.
const SWITCHES: &str = "json-output disable-custom-kernels trust-remote-code enable-prefill-logprobs \
    disable-grammar-support env ngrok";
/// The first two are flags of the engine's already.
const ONLY_VARIABLES: &str = "quantize speculate log-level attention prefix-caching";
/// TGI's own, where they are not Roundhouse's.
const DEFAULTS: [(&str, &str); 4] = [
    ("hostname", "0.0.0.0"),
    ("port", "3000"),
    ("max-concurrent-requests", "128"),
    ("graceful-termination-timeout", "90"),
];

/// The flags of TGI's launcher that were given, each with its value and the flag or variable that gave it.
#[derive(Clone, Default)]
pub struct TgiFlags(HashMap<&'static str, (String, String)>);

impl TgiFlags {
    /// For a command line that names no model in Roundhouse's own way. Names as common as `PORT` mean
    /// nothing to any other.
    pub fn with_variables(mut self) -> Self {
        for (name, _) in SETTINGS.iter().filter(|(name, _)| *name != "env") {
            let variable = name.to_uppercase().replace('-', "_");
            let value = std::env::var(&variable).unwrap_or_default().trim().to_owned();
            let is_off = lists(SWITCHES, name) && value.eq_ignore_ascii_case("false");
            if !value.is_empty() && !is_off {
                self.0.entry(name).or_insert((value, variable));
            }
        }
        for (name, value) in DEFAULTS {
            self.0.entry(name).or_insert((value.into(), format!("--{name}")));
        }
        self
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|(value, _)| &**value)
    }

    fn given(&self) -> impl Iterator<Item = (&Effect, &str, &str)> {
        SETTINGS
            .iter()
            .filter_map(|(name, effect)| self.0.get(name).map(|(value, how)| (effect, &**value, &**how)))
    }

    #[cfg(not(feature = "native"))]
    pub fn refuse_engine_settings(&self) -> Result<()> {
        match self.given().find(|(effect, ..)| matches!(effect, Engine(_))) {
            Some((_, _, how)) => Err(anyhow!(crate::drivers::needs_engine(how))),
            None => Ok(()),
        }
    }

    /// Adds what these flags say about the engine to its `own` flags, which come first.
    #[cfg(feature = "native")]
    pub fn tune(&self, own: &NativeSettings) -> Result<NativeSettings> {
        let mut settings = own.clone();
        for (effect, value, how) in self.given() {
            let Engine(flag) = effect else { continue };
            if own.has(flag) {
                continue;
            }
            // TGI needs it to hold the longest prompt. Here a prompt takes as many steps as it needs.
            let value = match value.parse::<usize>() {
                Ok(MAX_STEP_TOKENS..) if *flag == "step-tokens" => &MAX_STEP_TOKENS.to_string(),
                _ => value,
            };
            let command =
                NativeSettings::augment_args_for_update(Command::new("engine").no_binary_name(true));
            let matches = command.try_get_matches_from([format!("--{flag}={value}")]);
            matches.and_then(|matches| settings.update_from_arg_matches(&matches)).map_err(|error| {
                let cause = std::error::Error::source(&error).map(ToString::to_string);
                anyhow!("{how} cannot be used: {}", cause.unwrap_or_default())
            })?;
        }
        // Each is `id`, `id@revision` or `name=folder`.
        let adapters = self.get("lora-adapters").unwrap_or_default().split(',').map(str::trim);
        for adapter in adapters.filter(|adapter| !adapter.is_empty()) {
            let id = adapter.split('@').next().unwrap_or(adapter);
            let named = if adapter.contains('=') { adapter.to_owned() } else { format!("{id}={adapter}") };
            settings.adapters.push(named.parse().map_err(|cause| anyhow!("--lora-adapters: {cause}"))?);
        }
        Ok(settings)
    }

    pub fn apply(&self, config: &mut Config) -> Result<()> {
        for (effect, value, how) in self.given() {
            match effect {
                Early | Engine(_) => {}
                Sets(set) => set(config, value).with_context(|| format!("{how} cannot be used"))?,
                Effect::None(reason) => tracing::warn!("{how} has no effect: {reason}"),
                Refused(advice) => {
                    bail!("{how} is refused, since it cannot be honoured or ignored: {advice}")
                }
            }
        }
        if self.get("api-key").is_some() && config.metrics_listen.is_none() {
            tracing::warn!("metrics are not served; for those, pass --prometheus-port");
        }
        config.validate_callers()
    }
}

fn lists(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|listed| listed == name)
}

fn read<T: FromStr<Err: Display>>(text: &str, set: impl FnOnce(T)) -> Result<()> {
    text.parse().map(set).map_err(|cause| anyhow!("{cause}"))
}

/// A container's `HOSTNAME` is its own name, which TGI takes to mean every interface.
fn listen_on(config: &mut Config, host: &str) -> Result<()> {
    let otherwise =
        if host.eq_ignore_ascii_case("localhost") { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
    config.listen.0.set_ip(host.parse().unwrap_or(otherwise.into()));
    Ok(())
}

fn serve_metrics(config: &mut Config, port: &str) -> Result<()> {
    config.metrics_listen = Some(Address(SocketAddr::new(config.listen.0.ip(), port.parse()?)));
    Ok(())
}

fn allow_origins(config: &mut Config, origins: &str) -> Result<()> {
    config.cors_origins =
        origins.split(',').map(|origin| Spanned::new(0..0, Text(origin.trim().into()))).collect();
    Ok(())
}

fn limit_input(config: &mut Config, most: &str) -> Result<()> {
    each_model(config, most.parse()?, |model| &mut model.max_input_tokens)
}

fn each_model<T: Copy>(
    config: &mut Config,
    value: T,
    field: fn(&mut ModelEntry) -> &mut Option<T>,
) -> Result<()> {
    ensure!(!config.models.is_empty(), "for a URL, set it in a config file");
    config.models.values_mut().for_each(|model| *field(model.get_mut()) = Some(value));
    Ok(())
}

impl Args for TgiFlags {
    fn augment_args(command: Command) -> Command {
        let flags = SETTINGS.iter().filter(|(name, _)| !lists(ONLY_VARIABLES, name)).map(|(name, effect)| {
            let flag = Arg::new(name).long(name).conflicts_with("config").action(ArgAction::Append);
            let flag = flag.help_heading("As in TGI's launcher (see docs/tgi.md)").value_name("VALUE");
            let flag = flag.hide(matches!(effect, Effect::None(_) | Refused(_)));
            match *name {
                "model-id" => flag.conflicts_with("model"),
                "port" => flag.short('p'),
                "graceful-termination-timeout" => flag.short('g'),
                _ if lists(SWITCHES, name) => {
                    flag.num_args(0..=1).require_equals(true).default_missing_value("true")
                }
                _ => flag,
            }
        });
        command.args(flags)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for TgiFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = SETTINGS.iter().filter_map(|(name, _)| {
            let values =
                Vec::from_iter(matches.try_get_raw(name).ok()??.map(|value| value.to_string_lossy()));
            let value =
                if *name == "cors-allow-origin" { values.join(",") } else { values.last()?.to_string() };
            (!lists(SWITCHES, name) || value != "false").then(|| (*name, (value, format!("--{name}"))))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|more| self.0.extend(more.0))
    }
}
