//! `/metrics`: the policies' counters, and what each backend says at this moment.

use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::gateway::Gateway;

type ByBackend<M> = Family<[(&'static str, String); 1], M>;

pub async fn render(gateway: &Gateway) -> Result<String, std::fmt::Error> {
    let mut registry = Registry::with_prefix("roundhouse_backend");
    let mut gauge = |name, help| {
        let family = ByBackend::<Gauge>::default();
        registry.register(name, help, family.clone());
        family
    };
    let up = gauge("up", "Whether the backend answers");
    let running = gauge("running", "Sequences that hold KV");
    let waiting = gauge("waiting", "Sequences in the engine's queue");
    let kv_tokens = gauge("kv_tokens", "Room in the KV pool that sequences hold");
    let kv_capacity = gauge("kv_capacity_tokens", "The size of the KV pool");
    let preemptions = ByBackend::<Counter>::default();
    registry.register("preemptions", "Times that a sequence gave up its KV", preemptions.clone());

    for (engine, status) in gateway.router.probe().await {
        let label = [("backend", engine.name.to_string())];
        up.get_or_create(&label).set(status.is_ok().into());
        let Some(load) = status.ok().and_then(|status| status.load) else { continue };
        for (family, value) in [
            (&running, load.running),
            (&waiting, load.waiting),
            (&kv_tokens, load.kv_tokens),
            (&kv_capacity, load.kv_capacity),
        ] {
            family.get_or_create(&label).set(value as i64);
        }
        preemptions.get_or_create(&label).inc_by(load.preemptions);
    }
    let mut text = String::new();
    encode(&mut text, &gateway.registry)?;
    encode(&mut text, &registry)?;
    Ok(text)
}
