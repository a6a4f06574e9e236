//! Reads an engine's stream of events into outputs, for server-sent events and lines of JSON alike.

use std::time::Duration;

use async_stream::try_stream;
use roundhouse_api::{Counts, Error, ErrorKind, FinishReason, Generation, Output, Outputs, Scores};
use tokio::time::{Instant, timeout, timeout_at};

use crate::dialect::RouteSpec;
use crate::dialect::client::Client;
use crate::dialect::framing::{Framer, SurrogateJoiner};
use crate::dialect::lines::Lines;
use crate::dialect::refusal::{bad_backend, is_refusal, refusal};
use crate::dialect::repeats::{Repeat, Varying};

/// How long the counts may take that some engines send after the finish reason.
const TRAILER: Duration = Duration::from_secs(2);
/// How long the end of the HTTP body may follow the last event, if the connection is to be kept.
const CLOSING: Duration = Duration::from_millis(5);
/// The most text in one choice. It is millions of tokens, so only an engine that never stops reaches it.
const MAX_TEXT_BYTES: usize = 64 << 20;

/// The content of one event of an engine's stream, in our terms.
#[derive(Default)]
pub(crate) struct Chunk {
    pub(crate) outputs: Vec<Output>,
    pub(crate) prompt_scores: Vec<Scores>,
    pub(crate) counts: Counts,
    pub(crate) finish: Option<FinishReason>,
    /// An error in a form of the engine's own, as the usual JSON.
    pub(crate) failure: Option<serde_json::Value>,
    /// The fields in which the next event is likely to differ, if reading this one has changed no state.
    pub(crate) varying: &'static [Varying],
}

/// What a dialect's reader remembers from one event to the next.
#[derive(Default)]
pub(crate) struct StreamState {
    pub(crate) events: usize,
    /// The tokens that the engine has read, and those that it has generated.
    pub(crate) prompt: usize,
    pub(crate) tokens: usize,
    /// The last piece, and how many times running it has come.
    pub(crate) run: (String, usize),
    /// Whether the engine has a rule that lets it close the stream now.
    pub(crate) may_give_up: bool,
    /// Encrypted reasoning, which waits for the tool call that will carry it.
    pub(crate) reasoning_details: Vec<serde_json::Value>,
}

pub(crate) fn finish_reason(word: Option<&str>) -> Result<Option<FinishReason>, Error> {
    Ok(Some(match &*word.unwrap_or_default().to_ascii_lowercase() {
        "" | "none" | "null" => return Ok(None),
        "stop" | "eos" | "word" | "eos_token" | "stop_sequence" | "end_turn" | "complete" => {
            FinishReason::Stop
        }
        "length"
        | "limit"
        | "max_tokens"
        | "model_length"
        | "model_context_window_exceeded"
        | "repetition" => FinishReason::Length,
        "tool_calls" | "tool_call" | "function_call" | "tool_use" => FinishReason::ToolCalls,
        "content_filter"
        | "refusal"
        | "safety"
        | "recitation"
        | "prohibited_content"
        | "blocklist"
        | "spii"
        | "sensitive"
        | "guardrail_intervened" => FinishReason::ContentFilter,
        other => {
            return Err(bad_backend(format!("the engine ended the reply with {:?}", format!("{other:.20}"))));
        }
    }))
}

/// Reads the lines of one reply as chunks.
struct Reader {
    lines: Lines,
    parser: LineParser,
}

/// Parses server-sent events and lines of JSON alike.
struct LineParser {
    client: Client,
    route: &'static RouteSpec,
    job: Generation,
    framer: Framer,
    joiner: SurrogateJoiner,
    state: StreamState,
    text_bytes: usize,
    repeat: Option<Repeat>,
    /// The events that had to be parsed whole since the last that was a repeat.
    misses: usize,
}

/// What a line has brought.
#[expect(clippy::large_enum_variant, reason = "nearly all are chunks")]
enum Parsed {
    Nothing,
    Chunk(Chunk),
    End,
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Chunk>, Error> {
        loop {
            match self.lines.buffered().map(|line| self.parser.push(line)).transpose()? {
                Some(Parsed::Nothing) => {}
                Some(Parsed::Chunk(chunk)) => return Ok(Some(chunk)),
                None if self.lines.receive().await? => {}
                Some(Parsed::End) | None => return Ok(None),
            }
        }
    }
}

impl LineParser {
    fn push(&mut self, line: &[u8]) -> Result<Parsed, Error> {
        let starts_an_event = self.framer.is_between_events();
        if starts_an_event && line.is_empty() {
            return Ok(Parsed::Nothing);
        }
        if starts_an_event
            && self.text_bytes < MAX_TEXT_BYTES
            && let Some(output) = self.repeat.as_ref().and_then(|repeat| repeat.read(line))
        {
            self.state.events += 1;
            self.text_bytes += text_bytes(&output);
            self.misses = 0;
            return Ok(Parsed::Chunk(Chunk { outputs: vec![output], ..Chunk::default() }));
        }
        let text = str::from_utf8(line).map_err(|_| bad_backend("the engine's stream is not UTF-8"))?;
        let Some(event) = self.framer.push(text)? else { return Ok(Parsed::Nothing) };
        let event = self.joiner.mend(event);
        let chunk = match event.trim() {
            "[DONE]" => return Ok(Parsed::End),
            event if is_refusal(event) => return Err(refusal(&self.client, None, event.as_bytes())),
            event => self.read(event)?,
        };
        self.misses += 1;
        // Some hosts make every event unlike the others, so this is tried less and less often.
        if starts_an_event && self.misses.is_power_of_two() {
            self.repeat = Repeat::learn(line, &chunk).or(self.repeat.take());
        }
        Ok(Parsed::Chunk(chunk))
    }

    fn read(&mut self, event: &str) -> Result<Chunk, Error> {
        // Reasoning that a reader holds back is in no output yet.
        let held = self.state.reasoning_details.len();
        let chunk = (self.route.read)(event.as_bytes(), &self.job, &mut self.state)?;
        self.state.events += 1;
        if self.state.reasoning_details.len() > held {
            self.text_bytes += event.len();
        }
        self.text_bytes += chunk.outputs.iter().map(text_bytes).sum::<usize>();
        match &chunk.failure {
            Some(failure) => Err(refusal(&self.client, None, failure.to_string().as_bytes())),
            None if self.text_bytes > MAX_TEXT_BYTES => Err(bad_backend("the engine's reply has no end")),
            None => Ok(chunk),
        }
    }
}

fn text_bytes(output: &Output) -> usize {
    match output {
        Output::Text { text, .. } | Output::Reasoning(text) => text.len(),
        Output::Call(piece) => 1 + piece.id.len() + piece.name.len() + piece.arguments.len(),
        Output::Token(token) => token.bytes.as_ref().map_or(0, Vec::len),
        _ => 0,
    }
}

/// Returns after the first event, since several engines refuse only inside a 200.
pub(crate) async fn outputs(
    client: Client,
    route: &'static RouteSpec,
    job: Generation,
    lines: Lines,
) -> Result<Outputs, Error> {
    let parser = LineParser {
        client,
        route,
        job,
        framer: Framer::default(),
        joiner: SurrogateJoiner::default(),
        state: StreamState::default(),
        text_bytes: 0,
        repeat: None,
        misses: 0,
    };
    let mut reader = Box::new(Reader { lines, parser });
    let mut chunk = reader.next().await?.ok_or_else(Error::closed_early)?;
    Ok(Box::pin(try_stream! {
        let cached_tokens = chunk.counts.cached.unwrap_or(0);
        yield Output::Prefilled { cached_tokens, scores: std::mem::take(&mut chunk.prompt_scores) };
        let mut counts = Counts::default();
        let last = loop {
            let before = counts;
            counts = newer(chunk.counts, counts);
            // The caller stops reading at an end token, so the counts go before it.
            if chunk.finish.is_some() {
                let deadline = Instant::now() + TRAILER;
                while let Ok(Ok(Some(trailer))) = timeout_at(deadline, reader.next()).await {
                    counts = newer(trailer.counts, counts);
                }
                let _ = timeout(CLOSING, reader.lines.skip_blank_rest()).await;
            }
            if counts != before {
                yield Output::Counted(counts);
            }
            for output in chunk.outputs {
                yield output;
            }
            if let Some(reason) = chunk.finish {
                break Output::Finished(reason);
            }
            match reader.next().await {
                Ok(None) if reader.parser.state.may_give_up => break Output::Interrupted(None),
                // The engine is well, but cannot deliver the next part of this reply. It may be asked for the rest.
                Err(error) if error.kind == ErrorKind::Unsupported => break Output::Interrupted(Some(error)),
                next => chunk = next?.ok_or_else(Error::closed_early)?,
            }
        };
        yield last;
    }))
}

fn newer(new: Counts, old: Counts) -> Counts {
    // No context is this long, and sums of counts must not overflow.
    let pick = |new: Option<usize>, old| new.filter(|count| *count <= u32::MAX as usize).or(old);
    Counts {
        prompt: pick(new.prompt, old.prompt),
        cached: pick(new.cached, old.cached),
        output: pick(new.output, old.output),
        reasoning: pick(new.reasoning, old.reasoning),
    }
}
