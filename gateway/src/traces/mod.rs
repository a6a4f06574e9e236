//! A span for each traced request, in OpenTelemetry's conventions for generative AI. It holds no text.

mod export;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use roundhouse_api::{Error, Event, FinishReason, Prompt, Reply, Request, RequestKind, Trace, Usage};
use roundhouse_policies::{Flow, Permit, Policy};
use serde_json::{Value, json};

use self::export::Exporter;
use crate::config::TracesEntry;
use crate::wire::error_code;

/// `None` sends no spans. A caller's `traceparent` then reaches the engine as it came.
pub struct Traces(Option<(Exporter, f64)>);

impl Traces {
    pub fn start(entry: Option<&TracesEntry>) -> Result<Self> {
        let start =
            |entry: &TracesEntry| Ok((Exporter::start(entry)?, entry.share.map_or(1.0, |share| share.0)));
        entry.map(start).transpose().map(Self)
    }

    pub async fn flush(&self) {
        if let Some((exporter, _)) = &self.0 {
            exporter.flush().await;
        }
    }
}

impl Policy for Traces {
    type Permit = Box<Span>;

    async fn admit(&self, request: &mut Request) -> Result<Option<Box<Span>>, Error> {
        let Some((exporter, share)) = &self.0 else { return Ok(None) };
        let parent = request.trace.clone();
        let operation = match (&request.kind, request.prompts.first()) {
            _ if !parent.as_ref().map_or(fastrand::f64() < *share, |parent| parent.is_sampled) => {
                return Ok(None);
            }
            (RequestKind::Generate, Some(Prompt::Chat(_))) => "chat",
            (RequestKind::Generate, _) => "text_completion",
            (RequestKind::Embed, _) => "embeddings",
            (RequestKind::Rerank(_), _) => "rerank",
            (RequestKind::Tokenize { .. }, _) => return Ok(None),
        };
        let root = || Trace { id: fastrand::u128(1..), span: 0, is_sampled: true, state: None };
        let own = Trace { span: fastrand::u64(1..), ..parent.as_deref().cloned().unwrap_or_else(root) };
        let head = json!({
            "traceId": format!("{:032x}", own.id), "spanId": format!("{:016x}", own.span),
            "parentSpanId": parent.map(|parent| format!("{:016x}", parent.span)).unwrap_or_default(),
            "name": format!("{operation} {}", request.model), "kind": export::SERVER,
        });
        request.trace = Some(Arc::new(own));
        let sampling = request.sampling;
        let attributes = json!({
            "gen_ai.operation.name": operation, "gen_ai.provider.name": "roundhouse", "gen_ai.request.model": request.model,
            "gen_ai.request.max_tokens": request.max_tokens, "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p, "gen_ai.request.top_k": sampling.top_k.map(f64::from),
            "gen_ai.request.presence_penalty": sampling.presence_penalty, "gen_ai.request.frequency_penalty": sampling.frequency_penalty,
            "gen_ai.request.seed": request.seed.map(|seed| seed as i64), "gen_ai.request.choice.count": (request.n > 1).then_some(request.n),
            "gen_ai.response.id": request.id, "roundhouse.tenant": request.caller.tenant, "error.type": "cancelled",
        });
        let (usage, reasons) = Default::default();
        Ok(Some(Box::new(Span {
            exporter: exporter.clone(),
            head,
            attributes,
            began: now(),
            usage,
            reasons,
        })))
    }
}

pub struct Span {
    exporter: Exporter,
    head: Value,
    attributes: Value,
    /// Since 1970.
    began: Duration,
    usage: Usage,
    reasons: Vec<&'static str>,
}

fn now() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Permit for Box<Span> {
    fn accepted(&mut self, reply: &Reply) {
        self.attributes["gen_ai.response.model"] = self.attributes["gen_ai.request.model"].clone();
        self.attributes["roundhouse.backend"] = json!(reply.backend);
        self.attributes["roundhouse.queue_time"] = reply.delays.queueing.as_secs_f64().into();
    }

    async fn observe(&mut self, event: &Event) -> Result<Flow, Error> {
        let before = self.usage.output_tokens;
        self.usage.count(event);
        if before == 0 && self.usage.output_tokens > 0 {
            self.attributes["roundhouse.time_to_first_token"] =
                now().saturating_sub(self.began).as_secs_f64().into();
        }
        if let Event::Finished { reason, .. } = event {
            self.reasons.push(match reason {
                FinishReason::Stop | FinishReason::StopString(_) => "stop",
                FinishReason::ToolCalls => "tool_calls",
                FinishReason::Length => "length",
                FinishReason::ContentFilter => "content_filter",
            });
        }
        Ok(Flow::Pass)
    }

    async fn end(mut self, error: Option<&Error>) {
        self.attributes["error.type"] = error.map(|error| error_code(error.kind)).into();
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        let (mut span, attributes) = (self.head.take(), &mut self.attributes);
        attributes["gen_ai.usage.input_tokens"] = self.usage.prompt_tokens.into();
        attributes["gen_ai.usage.cache_read.input_tokens"] = self.usage.cached_tokens.into();
        attributes["gen_ai.usage.output_tokens"] = self.usage.output_tokens.into();
        attributes["gen_ai.response.finish_reasons"] = json!(self.reasons);
        span["status"] = json!({"code": if attributes["error.type"].is_null() { 0 } else { export::ERROR }});
        span["attributes"] = export::attributes(attributes.take());
        span["startTimeUnixNano"] = self.began.as_nanos().to_string().into();
        span["endTimeUnixNano"] = now().as_nanos().to_string().into();
        self.exporter.send(&span);
    }
}
