//! `/metrics`: the policies' counters, and what each backend says at this moment.

mod requests;
mod tgi;

use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use roundhouse_api::{Error, ErrorKind};
use roundhouse_router::Router;

pub use self::requests::RequestMetrics;
pub use self::tgi::TgiMetrics;
use super::Telemetry;

type ByBackend<M> = Family<[(&'static str, String); 1], M>;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Unless `is_whole`, it leaves out TGI's names, and the series by tenant, of which there may be very many.
pub async fn render(router: &Router, telemetry: &Telemetry, is_whole: bool) -> Result<String, Error> {
    let mut registry = Registry::with_prefix("roundhouse_backend");
    let mut gauge = |name, help| {
        let family = ByBackend::<Gauge>::default();
        registry.register(name, help, family.clone());
        family
    };
    let up = gauge("up", "Whether the backend answers");
    let drained = gauge("drained", "Whether an operator has drained the backend");
    let engines = gauge("engines", "Engines of the backend that are in rotation");
    let in_flight = gauge("in_flight", "Sequences that this gateway has on the backend");
    let running = gauge("running", "Sequences that hold KV");
    let waiting = gauge("waiting", "Sequences that wait for the backend, in the gateway or in the engine");
    let kv_tokens = gauge("kv_tokens", "Room in the KV pool that sequences hold");
    let kv_capacity = gauge("kv_capacity_tokens", "The size of the KV pool");
    let preemptions = ByBackend::<Counter>::default();
    registry.register("preemptions", "Times that a sequence gave up its KV", preemptions.clone());
    let drafted = ByBackend::<Counter>::default();
    let confirmed = ByBackend::<Counter>::default();
    registry.register("drafted_tokens", "Tokens that were computed on a guess", drafted.clone());
    registry.register("confirmed_tokens", "Those of them that were right", confirmed.clone());

    let mut all_waiting = 0;
    let mut all_running = 0;
    for pool in router.pools.values() {
        let label = [("backend", pool.name.to_string())];
        let endpoints = pool.endpoints().unwrap_or_default();
        let add = |family: &ByBackend<Gauge>, value: usize| {
            family.get_or_create(&label).inc_by(value as i64);
        };
        for endpoint in endpoints.iter() {
            // A remote engine's figures are those of its last probe.
            if pool.settings.is_local {
                let _ = endpoint.probe().await;
            }
            add(&in_flight, endpoint.in_flight());
            add(&waiting, endpoint.queued());
            let load = endpoint.reported_load();
            all_waiting += endpoint.queued() + load.map_or(0, |load| load.waiting);
            all_running += load.map_or(endpoint.in_flight(), |load| load.running);
            let Some(load) = load else { continue };
            add(&running, load.running);
            add(&waiting, load.waiting);
            let Some(kv) = load.kv else { continue };
            add(&kv_tokens, kv.tokens);
            add(&kv_capacity, kv.capacity);
            preemptions.get_or_create(&label).inc_by(kv.preemptions);
            drafted.get_or_create(&label).inc_by(load.drafted);
            confirmed.get_or_create(&label).inc_by(load.confirmed);
        }
        add(&drained, pool.is_drained().into());
        add(&up, endpoints.iter().any(|endpoint| endpoint.answers()).into());
        add(&engines, endpoints.iter().filter(|endpoint| endpoint.is_in_rotation()).count());
    }

    let mut canaries = Registry::with_prefix("roundhouse_canary");
    let withdrawn = Family::<_, Gauge>::default();
    canaries.register("withdrawn", "Whether the model's canary has been withdrawn", withdrawn.clone());
    for (name, route) in &router.routes {
        if let Some(is_withdrawn) = route.has_withdrawn_its_canary() {
            withdrawn.get_or_create(&[("model", name.clone())]).set(is_withdrawn.into());
        }
    }
    let mut text = String::new();
    let registries = [&telemetry.requests.registry, &router.metrics.registry, &registry, &canaries];
    let mut write = || {
        let mut registries = is_whole.then_some(&telemetry.registry).into_iter().chain(registries);
        registries.try_for_each(|registry| encode(&mut text, registry))?;
        if is_whole { telemetry.tgi.write(&mut text, all_waiting, all_running) } else { Ok(()) }
    };
    tokio::task::block_in_place(&mut write)
        .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
    Ok(text)
}
