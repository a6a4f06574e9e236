//! A span for each traced request, in OpenTelemetry's conventions for generative AI. It holds no text.

mod export;

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use async_trait::async_trait;
use opentelemetry::trace::{SpanContext, SpanKind, Status, TraceFlags, TraceState};
use opentelemetry::{InstrumentationScope, KeyValue, StringValue, Value};
use opentelemetry_sdk::trace::SpanData;
use roundhouse_api::{
    Error, Event, FinishReason, Prompt, Reply, Request, RequestContext, RequestKind, Trace, Usage,
};
use roundhouse_policies::{Permit, Policy};
use roundhouse_protocols::error_code;

use self::export::Exporter;

/// Where spans are sent.
pub struct TraceSettings {
    /// The collector's URL for traces, over OTLP/HTTP.
    pub endpoint: reqwest::Url,
    pub headers: http::HeaderMap,
    pub service_name: String,
    /// The share of the requests without a `traceparent` that are traced.
    pub share: f64,
}

/// The policy that makes spans. Without an exporter, a caller's `traceparent` reaches the engine as it came.
pub struct Traces(Option<(Exporter, f64)>);

impl Traces {
    pub fn start(settings: Option<TraceSettings>) -> Result<Self> {
        let Some(settings) = settings else { return Ok(Self(None)) };
        Ok(Self(Some((Exporter::start(&settings)?, settings.share))))
    }

    pub async fn flush(&self) {
        if let Some((exporter, _)) = &self.0 {
            exporter.flush().await;
        }
    }
}

#[async_trait]
impl Policy for Traces {
    async fn admit(
        &self,
        request: &mut Request,
        _: &mut RequestContext,
    ) -> Result<Option<Box<dyn Permit>>, Error> {
        let Some((exporter, share)) = &self.0 else { return Ok(None) };
        let Some(operation) = operation_name(request) else { return Ok(None) };
        let parent = request.trace.clone();
        let is_sampled = parent.as_ref().map_or(fastrand::f64() < *share, |parent| parent.is_sampled);
        if !is_sampled {
            return Ok(None);
        }
        let root = || Trace { id: fastrand::u128(1..), span: 0, is_sampled: true, state: None };
        let parent = parent.as_deref().cloned().unwrap_or_else(root);
        let own = Arc::new(Trace { span: fastrand::u64(1..), ..parent });
        request.trace = Some(own.clone());
        Ok(Some(Box::new(SpanPermit {
            exporter: exporter.clone(),
            trace: own,
            parent_span: parent.span,
            operation,
            model: request.model.clone(),
            attributes: request_attributes(request, operation),
            began: SystemTime::now(),
            usage: Usage::default(),
            finish_reasons: Vec::new(),
            error: Some("cancelled"),
        })))
    }
}

/// `None` for a request that no engine sees.
fn operation_name(request: &Request) -> Option<&'static str> {
    match (&request.kind, request.prompts.first()) {
        (RequestKind::Generate, Some(Prompt::Chat(_))) => Some("chat"),
        (RequestKind::Generate, _) => Some("text_completion"),
        (RequestKind::Embed, _) => Some("embeddings"),
        (RequestKind::Rerank(_), _) => Some("rerank"),
        (RequestKind::Tokenize { .. }, _) => None,
    }
}

fn request_attributes(request: &Request, operation: &'static str) -> Vec<KeyValue> {
    let sampling = request.sampling;
    let attributes: [(&'static str, Option<Value>); _] = [
        ("gen_ai.operation.name", Some(operation.into())),
        ("gen_ai.provider.name", Some("roundhouse".into())),
        ("gen_ai.request.model", Some(request.model.clone().into())),
        ("gen_ai.request.max_tokens", request.max_tokens.map(integer)),
        ("gen_ai.request.temperature", sampling.temperature.map(Value::F64)),
        ("gen_ai.request.top_p", sampling.top_p.map(Value::F64)),
        ("gen_ai.request.top_k", sampling.top_k.map(|top_k| Value::F64(top_k.into()))),
        ("gen_ai.request.presence_penalty", sampling.presence_penalty.map(Value::F64)),
        ("gen_ai.request.frequency_penalty", sampling.frequency_penalty.map(Value::F64)),
        ("gen_ai.request.seed", request.seed.map(|seed| Value::I64(seed as i64))),
        ("gen_ai.request.choice.count", (request.n > 1).then(|| integer(request.n))),
        ("gen_ai.response.id", Some(request.id.clone().into())),
        ("roundhouse.tenant", Some(request.caller.tenant.clone().into())),
    ];
    attributes.into_iter().filter_map(|(key, value)| Some(KeyValue::new(key, value?))).collect()
}

fn integer(count: usize) -> Value {
    Value::I64(count.try_into().unwrap_or(i64::MAX))
}

/// The span of one request, which is sent when this is dropped.
struct SpanPermit {
    exporter: Exporter,
    trace: Arc<Trace>,
    /// It is 0 if the trace begins here.
    parent_span: u64,
    operation: &'static str,
    model: String,
    attributes: Vec<KeyValue>,
    began: SystemTime,
    usage: Usage,
    finish_reasons: Vec<StringValue>,
    error: Option<&'static str>,
}

impl SpanPermit {
    fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.attributes.push(KeyValue::new(key, value));
    }
}

#[async_trait]
impl Permit for SpanPermit {
    fn accepted(&mut self, reply: &Reply) {
        self.set("gen_ai.response.model", self.model.clone());
        self.set("roundhouse.backend", reply.backend.clone());
        self.set("roundhouse.queue_time", reply.delays.queueing.as_secs_f64());
    }

    fn observe(&mut self, event: &Event, usage: Usage) {
        if self.usage.output_tokens == 0 && usage.output_tokens > 0 {
            self.set(
                "roundhouse.time_to_first_token",
                self.began.elapsed().unwrap_or_default().as_secs_f64(),
            );
        }
        self.usage = usage;
        if let Event::Finished { reason, .. } = event {
            let reason = match reason {
                FinishReason::Stop | FinishReason::StopString(_) => "stop",
                FinishReason::ToolCalls => "tool_calls",
                FinishReason::Length => "length",
                FinishReason::ContentFilter => "content_filter",
            };
            self.finish_reasons.push(reason.into());
        }
    }

    async fn end(&mut self, error: Option<&Error>) {
        self.error = error.map(|error| error_code(error.kind));
    }
}

impl Drop for SpanPermit {
    fn drop(&mut self) {
        self.set("gen_ai.usage.input_tokens", integer(self.usage.prompt_tokens));
        self.set("gen_ai.usage.cache_read.input_tokens", integer(self.usage.cached_tokens));
        self.set("gen_ai.usage.output_tokens", integer(self.usage.output_tokens));
        let finish_reasons = std::mem::take(&mut self.finish_reasons);
        self.set("gen_ai.response.finish_reasons", Value::Array(finish_reasons.into()));
        if let Some(error) = self.error {
            self.set("error.type", error);
        }
        let Trace { id, span, .. } = *self.trace;
        self.exporter.send(SpanData {
            span_context: SpanContext::new(
                id.into(),
                span.into(),
                TraceFlags::SAMPLED,
                false,
                TraceState::NONE,
            ),
            parent_span_id: self.parent_span.into(),
            parent_span_is_remote: self.parent_span != 0,
            span_kind: SpanKind::Server,
            name: format!("{} {}", self.operation, self.model).into(),
            start_time: self.began,
            end_time: SystemTime::now(),
            attributes: std::mem::take(&mut self.attributes),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: if self.error.is_some() { Status::error("") } else { Status::Unset },
            instrumentation_scope: InstrumentationScope::builder("roundhouse").build(),
        });
    }
}
