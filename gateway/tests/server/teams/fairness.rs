//! Who gets an engine's slots: when nobody has said how many it has, and when a request has many choices.

use std::io::Write;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::*;

const TENANTS: &str = "tenants = { a.keys = ['key-a'], b.keys = ['key-b'] }";

/// An engine that tells nothing of its slots, and serves requests in the order in which they come.
#[derive(Default)]
struct QueueingEngine {
    state: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// The prompt of each request so far.
    prompts: Vec<String>,
    ended: usize,
    most_at_once: usize,
}

impl QueueingEngine {
    /// `backend` goes into its part of the site's config.
    fn serving(site: &Site, slots: usize, backend: &str) -> Arc<Self> {
        let engine = Arc::<Self>::default();
        let shared = engine.clone();
        let url = Fake::listen(move |head, body, socket| {
            socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
            if head.starts_with("GET") {
                return socket.write_all(json!({"data": [{"id": "m"}]}).to_string().as_bytes());
            }
            let job: Value = serde_json::from_slice(body)?;
            shared.wait_for_a_slot(job["prompt"].as_str().unwrap(), slots);
            let event = |reason: Value| {
                format!("data: {}\n\n", json!({"choices": [{"text": "x", "finish_reason": reason}]}))
            };
            let began = socket.write_all(event(Value::Null).as_bytes());
            std::thread::sleep(Duration::from_millis(200));
            shared.state.lock().unwrap().ended += 1;
            shared.changed.notify_all();
            began.and_then(|()| socket.write_all((event("stop".into()) + "data: [DONE]\n\n").as_bytes()))
        });
        let backend = format!("[backends.new]\ndriver = 'openai'\nurl = '{url}'\n{backend}");
        site.edit("[models.other]", &format!("{backend}\n[models.new]\nbackends = ['new']\n[models.other]"));
        engine
    }

    fn wait_for_a_slot(&self, prompt: &str, slots: usize) {
        let mut queue = self.state.lock().unwrap();
        let place = queue.prompts.len();
        queue.prompts.push(prompt.into());
        queue.most_at_once = queue.most_at_once.max(place + 1 - queue.ended);
        drop(self.changed.wait_while(queue, |queue| place >= queue.ended + slots));
    }

    fn ended(&self) -> usize {
        self.state.lock().unwrap().ended
    }

    /// How many requests came before the one with this prompt.
    fn place_of(&self, prompt: &str) -> usize {
        self.state.lock().unwrap().prompts.iter().position(|other| other == prompt).unwrap()
    }
}

fn prompt(text: &str) -> Value {
    json!({"model": "new", "prompt": text, "max_tokens": 100})
}

#[test]
fn a_flood_waits_in_the_fair_queue_although_nobody_has_said_how_many_slots_the_engine_has() {
    let site = Site::new(TENANTS);
    let engine = QueueingEngine::serving(&site, 2, "");
    let server = site.serve();
    let _flood = Vec::from_iter((0..200).map(|_| server.stream("key-a", prompt("a"))));
    eventually("the engine is at work", || engine.ended() >= 8);
    server.with("key-b", "POST", "/v1/completions", prompt("b")).ok();
    assert!(engine.place_of("b") < 100, "{}", engine.place_of("b"));
}

#[test]
fn a_request_with_many_choices_lets_another_tenant_in_between_them() {
    let site = Site::new(TENANTS);
    let engine = QueueingEngine::serving(&site, 2, "max_concurrent = 2");
    let server = site.serve();
    let _many = server.stream("key-a", merged(prompt("a"), json!({"n": 128})));
    eventually("the engine is at work", || engine.ended() >= 2);
    server.with("key-b", "POST", "/v1/completions", prompt("b")).ok();
    assert!(engine.place_of("b") < 64, "{}", engine.place_of("b"));
    assert_eq!(engine.state.lock().unwrap().most_at_once, 2);
}

#[test]
fn a_request_that_began_with_one_slot_takes_those_that_come_free() {
    let site = Site::new(TENANTS);
    site.edit("driver =", "max_concurrent = 4\ndriver =");
    let server = site.serve();
    let mut others = Vec::from_iter((0..4).map(|_| server.stalled("key-b", 1)));
    let mut many = server.stream("key-a", merged(engine::body(1, Ending::Stalls), json!({"n": 4})));
    eventually("it waits", || server.gauge("backend_waiting") == 4.0);
    while let Some(other) = others.pop() {
        drop(other);
        assert_eq!(many.read(1), 1);
    }
}

#[test]
fn a_tenants_limit_on_concurrency_counts_each_choice_that_runs() {
    let site = Site::new("tenants.a = { keys = ['key-a'], max_concurrent = 3 }");
    let engine = QueueingEngine::serving(&site, 100, "");
    let server = site.serve();
    let reply = server.with("key-a", "POST", "/v1/completions", merged(prompt("a"), json!({"n": 7}))).ok();
    assert_eq!(reply.json()["choices"].as_array().unwrap().len(), 7);
    assert!(engine.state.lock().unwrap().most_at_once <= 3);

    let mut many = server.stream("key-a", merged(engine::body(1, Ending::Stalls), json!({"n": 50})));
    assert_eq!(many.read(3), 3);
    assert_eq!(server.gauge("backend_in_flight"), 3.0);
    server.ask("key-a", 1, json!({})).error(429, "3 requests at once");
}

mod on_store_servers {
    use roundhouse_testkit::store_servers::empty_redis;

    use super::*;

    #[test]
    #[ignore = "needs Redis"]
    fn replicas_keep_to_a_backends_slots_together_and_a_flooded_one_lets_the_other_have_some() {
        for slots in [1, 3] {
            let site = Site::new(&format!("limits = '{}'\n{TENANTS}", empty_redis()));
            let engine = QueueingEngine::serving(&site, 100, &format!("max_concurrent = {slots}"));
            let replicas = [site.serve(), site.serve()];
            let _flood = Vec::from_iter((0..200).map(|_| replicas[0].stream("key-a", prompt("a"))));
            eventually("the engine is at work", || engine.ended() >= 2 * slots);
            at_once(4, |_| replicas[1].with("key-b", "POST", "/v1/completions", prompt("b")).ok());
            assert!(engine.place_of("b") < 50, "{}", engine.place_of("b"));
            assert_eq!(engine.state.lock().unwrap().most_at_once, slots);
        }
    }
}
