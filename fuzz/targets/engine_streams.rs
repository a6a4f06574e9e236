//! Reads an engine's reply. The input's first three bytes choose the driver, the level and the options. The rest is
//! the reply's body, which a server in this process sends over loopback.

#![no_main]

use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use futures::StreamExt;
use roundhouse_api::{Backend, Capabilities, Conversation, Generation, Input, Message};
use roundhouse_remote::{DIALECTS, Remote, Settings, Upstream, UpstreamOptions};
use roundhouse_testkit::Fake;
use tokio::runtime::{Builder, Runtime};

static REPLY: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
static UPSTREAM: LazyLock<Arc<Upstream>> = LazyLock::new(|| {
    let url = Fake::listen(|_, _, socket| std::io::Write::write_all(socket, &REPLY.lock().unwrap()));
    let options = UpstreamOptions { connect_timeout: Duration::from_secs(5), ..UpstreamOptions::default() };
    Upstream::new(url.parse().unwrap(), options).unwrap()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [driver, level, options, body @ ..] = input else { return };
    let status = if options & 4 == 0 { 200 } else { 400 };
    *REPLY.lock().unwrap() =
        [format!("HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n").as_bytes(), body].concat();
    let input = match level % 3 {
        0 => Input::Tokens([1, 2].into()),
        1 => Input::Text("a".into()),
        _ => {
            Input::Chat(Conversation { messages: vec![Message::default()], ..Conversation::default() }.into())
        }
    };
    let capabilities = Arc::new(Capabilities { context: Some(64), ..Capabilities::default() });
    let job = Generation {
        max_tokens: Some(9),
        logprobs: (options & 1 != 0).then_some(2),
        prompt_logprobs: options & 3 == 3,
        ..Generation::new(capabilities, input)
    };
    RUNTIME.block_on(async {
        let dialect = DIALECTS[usize::from(*driver) % DIALECTS.len()];
        let backend = Remote::new(dialect, UPSTREAM.clone(), None, Settings::default());
        if let Ok(outputs) = backend.generate(job).await {
            outputs.count().await;
        }
    });
});
