//! Fair turns at a backend that is full.

use std::io::Read;
use std::net::TcpStream;

use roundhouse_testkit::*;
use serde_json::json;

/// A backend of one slot, which a request of the tenant `a` holds.
struct Full {
    server: Server,
    fake: Fake,
    holder: TcpStream,
    waiting: Vec<TcpStream>,
}

impl Full {
    fn new(top: &str, a: &str) -> Self {
        let fake = Fake::llama_server(Script::Stall(vec![token("a", 1, 1)]));
        let config = format!(
            "admin_key = 'admin'\n{top}\ntenants = {{ a = {{ keys = ['a'], {a} }}, b.keys = ['b'] }}
            models.m = {{ backends = ['old'], tokenizer = 'tiny' }}\n{}\nmax_concurrent = 1",
            fake.backend("old")
        );
        let mut server = Server::with_config(&Model::random(), &config);
        server.key = Some("a");
        let holder = server.open(json!({}));
        eventually("the slot is taken", || fake.open_jobs() == 1);
        fake.play(Script::Pieces(vec![token("ok", 1, 1), finished("eos", 1)]));
        Self { server, fake, holder, waiting: vec![] }
    }

    /// Each prompt is its tenant's name, `size` times.
    fn join(&mut self, tenant: &'static str, count: usize, size: usize) {
        self.server.key = Some(tenant);
        self.waiting.extend((0..count).map(|_| self.server.open(json!({"prompt": tenant.repeat(size)}))));
        eventually("they wait", || self.server.metric("backend_waiting", "") == self.waiting.len() as f64);
    }

    /// Frees the slot, and gives the tenant and the tokens of each request in the order served.
    fn drain(self) -> Vec<(char, usize)> {
        drop(self.holder);
        eventually("all are served", || self.fake.jobs().len() == 1 + self.waiting.len());
        let prompts =
            self.fake.jobs().into_iter().skip(1).map(|job| spelled(&job["prompt"]).replace("{bos}", ""));
        prompts.map(|prompt| (prompt.chars().next().unwrap(), prompt.len() + 2)).collect()
    }
}

#[test]
fn one_request_takes_the_next_free_slot_from_a_flood() {
    let mut full = Full::new("", "");
    full.join("a", 30, 1);
    full.join("b", 1, 1);
    assert_eq!(full.drain()[0].0, 'b');
}

#[test]
fn busy_tenants_get_tokens_by_weight_however_large_their_requests() {
    let mut full = Full::new("", "weight = 2");
    full.join("a", 100, 18);
    full.join("b", 20, 58);
    let served = full.drain();
    let tokens = |tenant| {
        served[..90].iter().filter(|(name, _)| *name == tenant).map(|(_, tokens)| *tokens as f64).sum::<f64>()
    };
    assert!((tokens('a') / tokens('b') - 2.0).abs() < 0.2, "{served:?}");
}

#[test]
fn a_tenants_queue_is_bounded_in_length_and_in_time() {
    let mut full = Full::new("", "max_queued = 2");
    full.join("a", 2, 1);
    let refused = full.server.complete(json!({}));
    assert_eq!(
        (&refused.error(429, "`max_queued`")["code"], refused.header("retry-after")),
        (&json!("rate_limit_exceeded"), Some("1"))
    );
    full.join("b", 3, 1);

    let full = Full::new("", "queue_timeout_seconds = 1");
    full.server.complete(json!({})).error(429, "`queue_timeout_seconds`");
    assert_eq!(full.server.metric("backend_waiting", ""), 0.0);
}

#[test]
fn when_the_queue_has_too_many_bytes_the_heaviest_tenant_is_shed() {
    let mut full = Full::new("max_queued_bytes = 150_000", "");
    full.join("a", 1, 10_000);
    full.join("a", 1, 10_000);
    full.server.complete(json!({"prompt": "a".repeat(1000)})).error(429, "`max_queued_bytes`");
    full.server.key = Some("b");
    let light = full.server.open(json!({"prompt": "b".repeat(1000)}));
    let mut status = [0; 12];
    full.waiting.pop().unwrap().read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 429");
    full.waiting.push(light);
    assert_eq!(full.drain(), [('b', 1002), ('a', 10_002)]);
}

#[test]
fn more_choices_than_slots_run_in_turn() {
    let fake = Fake::llama_server(Script::Stall(vec![token("a", 1, 1)]));
    let config = format!(
        "models.m = {{ backends = ['old'], tokenizer = 'tiny' }}\n{}\nmax_concurrent = 2",
        fake.backend("old")
    );
    let server = Server::with_config(&Model::random(), &config);
    let held = server.open(json!({"n": 5}));
    eventually("two have begun", || fake.open_jobs() == 2 && server.metric("backend_in_flight", "") == 2.0);
    drop(held);
    fake.play(Script::Pieces(vec![token("ok", 1, 1), finished("eos", 1)]));
    assert_eq!((server.chat(json!({"n": 5})).choice(4).0, fake.jobs().len()), ("ok".into(), 7));
}

#[test]
fn the_native_engine_is_shared_fairly_too() {
    let mut model = Model::random();
    model.weights.config["max_position_embeddings"] = json!(1 << 21);
    let tenants = "admin_key = 'admin'\ntenants = { a.keys = ['a'], b.keys = ['b'] }";
    let mut server =
        Server::native(&model, tenants, "max_running = 1\nmax_queued = 3\nkv_cache_tokens = 2097152");
    let queue_is = |server: &Server, length| {
        eventually("the queue settles", || server.metric("backend_waiting", "") == length)
    };
    server.key = Some("a");
    let holder = server.open(json!({}));
    eventually("it runs", || server.metric("backend_running", "") == 1.0);
    let _flood = [(); 3].map(|()| server.open(json!({})));
    queue_is(&server, 3.0);
    server.key = Some("b");
    let _light = server.open(json!({"max_tokens": 2}));
    // The flood's newest request makes room for it.
    eventually("one is shed", || {
        server.metric("requests_total", "tenant=\"a\",model=\"m\",outcome=\"limited\"") == 1.0
    });
    drop(holder);
    eventually("it is served", || {
        server.metric("requests_total", "tenant=\"b\",model=\"m\",outcome=\"done\"") == 1.0
    });
    queue_is(&server, 1.0);
}
