//! Budgets and the ledger over an engine whose tokens only it can count.

use std::io::{Read, Write};

use super::*;

const CHUNK_TOKENS: usize = 16;

/// Serves the model "new", whose tokens are bytes, and which sends many in a chunk. After a prompt that starts with
/// `!` it stalls where it would give its counts.
fn serve(tenant: &str) -> (Site, Server) {
    let url = Fake::listen(|head, body, socket| {
        socket.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
        if head.starts_with("GET") {
            return socket.write_all(json!({"data": [{"id": "m"}]}).to_string().as_bytes());
        }
        let job: Value = serde_json::from_slice(body)?;
        let prompt = job["prompt"].as_str().unwrap();
        let output = "7-".repeat(5000)[..job["max_tokens"].as_u64().unwrap() as usize].to_owned();
        for chunk in output.as_bytes().chunks(CHUNK_TOKENS) {
            write!(socket, "data: {}\n\n", json!({"choices": [{"text": str::from_utf8(chunk).unwrap()}]}))?;
        }
        if prompt.starts_with('!') {
            return socket.read(&mut [0]).map(drop);
        }
        let usage = json!({"prompt_tokens": prompt.len(), "completion_tokens": output.len()});
        let last = json!({"choices": [{"text": "", "finish_reason": "length"}], "usage": usage});
        write!(socket, "data: {last}\n\ndata: [DONE]\n\n")
    });
    let site = Site::new(&format!("tenants.a = {{ keys = ['key-a'], {tenant} }}"));
    let model = format!("[backends.new]\ndriver = 'openai'\nurl = '{url}'\n[models.new]\nbackends = ['new']");
    site.edit("[models.other]", &format!("{model}\n[models.other]"));
    let server = site.serve();
    (site, server)
}

fn body(prompt: &str, max_tokens: u64) -> Value {
    json!({"model": "new", "prompt": prompt, "max_tokens": max_tokens})
}

#[test]
fn the_engine_is_told_to_stop_where_the_budget_ends() {
    let (site, server) = serve("tokens_per_day = 1000");
    let reply = server.with("key-a", "POST", "/v1/completions", body("12345", 10_000)).ok();
    assert_eq!(reply.choice(0).1, "length");
    assert_eq!(reply.choice(0).0.len(), 995);
    eventually("it is recorded", || site.totals() == [1, 5, 995]);
}

#[test]
fn a_caller_that_leaves_before_the_counts_is_charged_what_earlier_replies_suggest() {
    let (site, server) = serve("weight = 1");
    server.with("key-a", "POST", "/v1/completions", body(&"火车".repeat(100), 320)).ok();
    let mut stream = server.stream("key-a", body(&format!("!{}", "晚点".repeat(500)), 1600));
    let chunks = (&mut stream.0).lines().map_while(Result::ok).filter(|line| line.contains("7-"));
    assert_eq!(chunks.take(1600 / CHUNK_TOKENS).count(), 1600 / CHUNK_TOKENS);
    drop(stream);
    eventually("both are recorded", || {
        site.rows("usage --requests").iter().any(|row| row["outcome"] == "cancelled")
    });
    let [_, prompt, output] = site.totals();
    assert!(prompt.abs_diff(600 + 3001) < 100 && output.abs_diff(320 + 1600) < 50, "{prompt} and {output}");
}
