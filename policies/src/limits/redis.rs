//! Limits that replicas share, in Redis or Valkey.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Script, TlsCertificates};

use super::claim::{Answer, Claim, CounterLevel, PARTS, SHARE, Verdict};
use super::slots::{Demand, SlotReport};
use crate::locked;
use crate::store::{ServerUrl, within};

/// A server that is slower than this is down.
const TIMEOUT: Duration = Duration::from_secs(2);
/// How long a dead replica is counted, and keeps its slots.
const REPORT_LIFE: Duration = Duration::from_secs(5);
/// Of the layout that `claim.lua` and `slots.lua` describe.
const VERSION: &str = "1";
const VERSION_KEY: &str = "roundhouse:schema";

pub(crate) struct Redis {
    client: Client,
    script: Script,
    slots_script: Script,
    /// `None` from a failure until [`Self::connect`] succeeds, so that only the first requests wait.
    connection: Mutex<Option<MultiplexedConnection>>,
    lease_life: Duration,
}

impl Redis {
    pub(crate) async fn open(address: &ServerUrl, lease_life: Duration) -> Result<Self> {
        let client = match address.certificates()? {
            Some(roots) => Client::build_with_tls(
                address.url.as_str(),
                TlsCertificates { client_tls: None, root_cert: Some(roots) },
            ),
            None => Client::open(address.url.as_str()),
        }?;
        let script = Script::new(include_str!("claim.lua"));
        let slots_script = Script::new(include_str!("slots.lua"));
        let redis = Self { client, script, slots_script, connection: Mutex::default(), lease_life };
        redis.connect().await?;
        Ok(redis)
    }

    pub(super) fn is_up(&self) -> bool {
        locked(&self.connection).is_some()
    }

    /// Connects if need be, and checks the server. That includes a write, which a full one refuses.
    pub(super) async fn connect(&self) -> Result<()> {
        let checked = async {
            let settings =
                AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
            let known = locked(&self.connection).clone();
            let is_new = known.is_none();
            let mut connection = match known {
                Some(connection) => connection,
                None => self.client.get_multiplexed_async_connection_with_config(&settings).await?,
            };
            redis::cmd("SET").arg(&[VERSION_KEY, VERSION, "NX"]).exec_async(&mut connection).await?;
            let version: String = redis::cmd("GET").arg(VERSION_KEY).query_async(&mut connection).await?;
            ensure!(
                version == VERSION,
                "its schema has version {version:.20}, and this Roundhouse knows only {VERSION}; upgrade Roundhouse"
            );
            if is_new {
                self.script.load_async(&mut connection).await?;
                *locked(&self.connection) = Some(connection);
            }
            Ok(())
        };
        within(TIMEOUT, checked).await.inspect_err(|error| self.fail(error))
    }

    pub(crate) async fn claim(&self, process: &str, lease: u64, claim: &Claim) -> Result<Answer> {
        let mut connection = locked(&self.connection).clone().context("it is down")?;
        let mut call = self.script.prepare_invoke();
        let counters = claim.counters.iter().map(|counter| &counter.name);
        for name in counters.chain(claim.buckets.iter().map(|bucket| &bucket.name)) {
            call.key(format!("roundhouse:{name}"));
        }
        call.arg(serde_json::to_string(claim)?).arg(process).arg(format!("{process}.{lease}"));
        call.arg(self.lease_life.as_millis() as u64).arg(PARTS).arg(SHARE);
        let numbers =
            within(TIMEOUT, async { Ok(call.invoke_async::<Vec<i64>>(&mut connection).await?) }).await;
        numbers.and_then(|numbers| answer(claim, &numbers)).inspect_err(|error| self.fail(error))
    }

    /// Returns the slots that are granted, and the demand of each replica, this one's first.
    pub(super) async fn report_slots(
        &self,
        process: &str,
        name: &str,
        report: SlotReport,
    ) -> Result<(usize, Vec<Demand>)> {
        let mut connection = locked(&self.connection).clone().context("it is down")?;
        let SlotReport { slots, wanted, held, asked, had_turn } = report;
        let mut call = self.slots_script.key(format!("roundhouse:{name}"));
        call.arg(process)
            .arg(&[slots, wanted, held, asked, had_turn.into()])
            .arg(REPORT_LIFE.as_millis() as u64);
        let reported = async {
            let numbers = call.invoke_async::<Vec<usize>>(&mut connection).await?;
            let Some((granted, pairs @ [_, _, ..])) = numbers.split_first() else {
                bail!("its answer makes no sense")
            };
            let demands =
                pairs.chunks_exact(2).map(|pair| Demand { wanted: pair[0], last_turn: pair[1] as i64 });
            Ok((*granted, demands.collect()))
        };
        within(TIMEOUT, reported).await.inspect_err(|error| self.fail(error))
    }

    /// Returns whether the mark is new.
    pub(super) async fn mark(&self, name: &str, life: Duration) -> Result<bool> {
        let mut connection = locked(&self.connection).clone().context("it is down")?;
        let mut command = redis::cmd("SET");
        command.arg(format!("roundhouse:{name}")).arg(1).arg("PX").arg(life.as_millis() as u64).arg("GET");
        within(TIMEOUT, async { Ok(command.query_async::<Option<String>>(&mut connection).await?.is_none()) })
            .await
    }

    fn fail(&self, error: &anyhow::Error) {
        if locked(&self.connection).take().is_some() {
            tracing::warn!("the limits store is down: {error}");
        }
    }
}

fn answer(claim: &Claim, numbers: &[i64]) -> Result<Answer> {
    let (verdict, levels) = match numbers.split_first() {
        Some((verdict, levels)) if levels.len() == 2 * claim.counters.len() + claim.buckets.len() => {
            (verdict, levels)
        }
        _ => bail!("its answer makes no sense"),
    };
    let (counters, buckets) = levels.split_at(2 * claim.counters.len());
    Ok(Answer {
        verdict: match *verdict {
            -1 => Verdict::Refused,
            -2 => Verdict::Unseeded,
            units => Verdict::Granted(units),
        },
        counters: counters.chunks(2).map(|pair| CounterLevel { spent: pair[0], held: pair[1] }).collect(),
        buckets: buckets.to_vec(),
    })
}
