//! The stand-ins' health, load, faults and connections.

use std::io::Write;
use std::net::TcpStream;

use roundhouse_testkit::eventually;
use serde_json::json;

use super::{agent, each, folder, lowest, post};
use crate::engines::Kind::{self, *};
use crate::engines::{Engine, Fault};

#[test]
fn stand_ins_give_their_context_and_load() {
    each(&[Vllm, Nim, Sglang, Dynamo, LlamaCpp, Tgi], |kind, engine| {
        let get =
            |path| agent().get(format!("{}{path}", engine.url)).call().unwrap().body_mut().read_to_string();
        let (path, field, metrics, gauge) = match kind {
            Vllm => ("/v1/models", "max_model_len", "/metrics", "vllm:num_requests_waiting{"),
            Nim => ("/v1/models", "max_model_len", "/v1/metrics", "vllm:num_requests_waiting{"),
            Sglang => ("/v1/models", "max_model_len", "/metrics", "sglang:num_queue_reqs{"),
            Dynamo => ("/v1/models", "context_window", "/metrics", "dynamo_frontend_queued_requests{"),
            LlamaCpp => ("/props", "n_ctx", "/metrics", "llamacpp:requests_deferred 0"),
            _ => ("/info", "max_total_tokens", "/metrics", "tgi_queue_size 0"),
        };
        assert!(get(path).unwrap().contains(&format!("\"{field}\":4096")), "{kind:?}");
        assert!(get(metrics).unwrap().contains(gauge), "{kind:?}");
    });
}

#[test]
fn stand_ins_fail_on_demand() {
    each(&Kind::ALL, |kind, engine| {
        let under = |fault| {
            engine.fail(Some(fault));
            post(engine, lowest(kind, "\n", json!({})))
        };
        let cut = under(Fault::CloseAfter(1));
        assert_eq!((cut.whole, &*cut.text), (false, "an"), "{kind:?}");
        let failed = under(Fault::ErrorAfter(1));
        assert!(failed.whole && failed.text == "an" && failed.body.contains("out of memory"), "{kind:?}");
        let (overloaded, refused) = match kind {
            Sglang | Tgi => (200, 200),
            Triton => (503, 500),
            Dynamo => (529, 400),
            OpenAi => (429, 400),
            _ => (503, 400),
        };
        assert_eq!((under(Fault::Overloaded).status, under(Fault::BadRequest).status), (overloaded, refused));
        assert_eq!(under(Fault::Status(418, "tea".into())).status, 418);
        assert!(under(Fault::Html).body.starts_with("<!DOCTYPE"));
        assert!(under(Fault::Garbage).body.contains(char::REPLACEMENT_CHARACTER));
    });
}

#[test]
fn stand_ins_stop_when_they_are_hung_up_on() {
    each(&Kind::ALL, |kind, engine| {
        let (path, body, _) = lowest(kind, "\n", json!({}));
        let (head, body) =
            (format!("POST {path} HTTP/1.1\r\ncontent-type: application/json"), body.to_string());
        for fault in [Fault::StallAfter(1), Fault::Silent, Fault::EndlessLine] {
            engine.fail(Some(fault));
            let mut socket = TcpStream::connect(engine.address).unwrap();
            write!(socket, "{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).unwrap();
            eventually("the request opens", || engine.open() == 1);
            drop(socket);
            eventually("the request closes", || engine.open() == 0);
        }
    });
}

#[test]
fn stand_ins_report_their_health_and_give_their_port_back() {
    let folder = folder();
    for kind in Kind::ALL {
        let engine = Engine::start(kind, folder.path());
        let path = match kind {
            Ollama => "/api/version",
            Triton => "/v2/health/ready",
            Nim => "/v1/health/ready",
            OpenAi => "/v1/models",
            _ => "/health",
        };
        let (agent, url, address) = (agent(), format!("{}{path}", engine.url), engine.address);
        let status = || agent.get(&url).call().map(|response| response.status().as_u16()).ok();
        assert_eq!(status(), Some(200), "{kind:?}");
        engine.set_healthy(false);
        assert_eq!((status(), engine.probes()), (Some(503), 2), "{kind:?}");
        drop(engine);
        let _again = Engine::start_at(kind, folder.path(), address);
        eventually("it answers again", || status() == Some(200));
    }
}
