//! Parses what a model writes, as reasoning, text and tool calls. The input's first two bytes choose the format and
//! the request. The rest is the output, a byte to a token.
//!
//! The formats are those that `tool_format` names, and those of the `.jinja` files in the folder `TEMPLATES`.

#![no_main]

use std::sync::{Arc, LazyLock, Mutex};

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, stream};
use roundhouse_adapt::{Model, ResponseState, Settings};
use roundhouse_api::{
    Backend, Capabilities, Conversation, Error, Event, FinishReason, Generation, Level, Message, Output,
    Outputs, Prompt, Request, Role, Status, Token, ToolChoice,
};
use serde_json::json;
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().unwrap());
static MODELS: LazyLock<Vec<Arc<Model>>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    roundhouse_testkit::Model::random().write(folder.path());
    let names = ["hermes", "qwen_xml", "llama3", "mistral", "harmony", "plain"];
    let named = names.map(|name| Settings { tool_format: name.parse().ok(), ..Settings::default() });
    let files =
        std::env::var_os("TEMPLATES").into_iter().flat_map(|folder| std::fs::read_dir(folder).unwrap());
    let mut paths = Vec::from_iter(files.map(|file| file.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|kind| kind == "jinja"));
    paths.sort();
    let found = paths.into_iter().map(|path| Settings { chat_template: Some(path), ..Settings::default() });
    let load = |settings| Arc::new(Model::load(Some(folder.path()), settings).unwrap());
    named.into_iter().chain(found).map(load).collect()
});

/// An engine that ignores grammars, and gives each job the next piece of its output. A zero byte ends a piece.
struct Recording(Mutex<Vec<Vec<u8>>>);

#[async_trait]
impl Backend for Recording {
    async fn probe(&self) -> Result<Status, Error> {
        Ok(Status::default())
    }

    fn accepts(&self, _: &Generation) -> Result<(), Error> {
        Ok(())
    }

    async fn generate(&self, _: Generation) -> Result<Outputs, Error> {
        let piece = self.0.lock().unwrap().pop().ok_or_else(Error::closed_early)?;
        let mut outputs = vec![Output::Prefilled { cached_tokens: 0, scores: Vec::new() }];
        outputs.extend(piece.into_iter().map(|byte| Output::Token(Token::of_id(byte.into(), None))));
        outputs.push(Output::Finished(FinishReason::Stop));
        Ok(stream::iter(outputs).map(Ok).boxed())
    }
}

fn request(options: u8) -> Request {
    let properties =
        json!({"path": {"type": "string"}, "size": {"type": "integer"}, "tags": {"type": "array"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["path"]});
    let function =
        json!({"name": "save", "description": "d", "parameters": parameters, "strict": options & 1 != 0});
    let chat = Conversation {
        messages: vec![Message::new(Role::User, "a")],
        tools: vec![json!({"type": "function", "function": function})].into(),
        tool_choice: if options & 6 == 6 { ToolChoice::Required } else { ToolChoice::Auto },
        single_call: options & 8 != 0,
        ..Conversation::default()
    };
    Request {
        prompts: vec![Prompt::Chat(chat)],
        n: 1,
        stop: if options & 16 == 0 { Vec::new() } else { vec!["e\n".into()] },
        max_tokens: (options & 96 == 96).then_some(40),
        ..Request::default()
    }
}

async fn parse(model: Arc<Model>, request: Request, output: &[u8]) -> Result<(), Error> {
    let backend = Arc::new(Recording(Mutex::new(output.rsplit(|byte| *byte == 0).map(Vec::from).collect())));
    let capabilities = Arc::new(Capabilities {
        levels: vec![Level::Tokens],
        context: Some(1 << 16),
        reports_every_id: true,
        ..Capabilities::default()
    });
    let mut response = ResponseState::new(model, request.into(), std::slice::from_ref(&capabilities)).await?;
    let prepared = response.prepare(&*backend, &capabilities, &Arc::default())?;
    let mut attempt = response.start(&prepared, backend, 1, None).await?;
    while response.next(&mut attempt).await? != Event::Done {}
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [format, options, output @ ..] = input else { return };
    let model = MODELS[usize::from(*format) % MODELS.len()].clone();
    RUNTIME.block_on(parse(model, request(*options), output).map(drop));
});
