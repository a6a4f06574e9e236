//! Why a reply ends early, and how each engine says so. The versions are those of each engine's file.

use serde_json::{Value, json};

use super::Kind::*;
use super::exchange::Exchange;

pub type Answer<T = ()> = Result<T, Halt>;

pub enum Halt {
    /// The body does not fit the schema: a wrong type, or an unknown field.
    Malformed(String),
    Invalid(String),
    TooLong(String),
    NoModel(String),
    Overloaded,
    Unhealthy,
    Failed,
    /// The body ends properly, with nothing more said.
    Quiet,
    /// The connection is gone, or is to be cut.
    Cut,
}

impl From<std::io::Error> for Halt {
    fn from(_: std::io::Error) -> Self {
        Self::Cut
    }
}

pub fn require(holds: bool, message: impl Into<String>) -> Answer {
    if holds { Ok(()) } else { Err(Halt::Invalid(message.into())) }
}

pub fn conclude(x: &mut Exchange, answer: Answer) -> Answer {
    match answer {
        Ok(()) | Err(Halt::Quiet) => {}
        Err(Halt::Cut) => return Err(Halt::Cut),
        Err(halt) => tell(x, &halt)?,
    }
    if x.streaming {
        x.chunk(b"")?;
    }
    if x.header("connection").is_some_and(|value| value == "close") { Err(Halt::Cut) } else { Ok(()) }
}

fn status_and_message(x: &Exchange, halt: &Halt) -> (u16, String) {
    use Halt::*;
    let (status, message): (u16, &str) = match (halt, x.kind) {
        (Malformed(why), Tgi) => (422, why),
        (Invalid(why) | TooLong(why), Tgi) => (422, &format!("Input validation error: {why}")),
        (Invalid(why) | TooLong(why), Triton) => (500, &format!("Error generating stream: {why}")),
        (Malformed(why) | Invalid(why) | TooLong(why), _) => (400, why),
        (NoModel(name), Ollama) => (404, &format!("model '{name}' not found")),
        (NoModel(name), Triton) => (404, &format!("Request for unknown model: '{name}' is not found")),
        (NoModel(_), Dynamo) => (404, "Model not found"),
        (NoModel(name), _) => (404, &format!("The model `{name}` does not exist.")),
        (Overloaded, Tgi) => (429, "Model is overloaded"),
        (Overloaded, OpenAi) => (429, "Rate limit reached for requests"),
        (Overloaded, Dynamo) => (529, "Service temporarily overloaded"),
        (Overloaded, Ollama) => (503, "server busy, please try again.  maximum pending requests exceeded"),
        (Overloaded, Triton) => (503, "Exceeds maximum queue size"),
        (Overloaded, _) => (503, "The request queue is full."),
        (Unhealthy, LlamaCpp) => (503, "Loading model"),
        (Unhealthy, _) => (503, "unhealthy"),
        (_, Tgi) => (424, "Request failed during generation: Server error: out of memory"),
        (_, Triton) => (500, "Error generating stream: out of memory"),
        _ => (500, "out of memory"),
    };
    (status, message.to_owned())
}

fn body(x: &Exchange, halt: &Halt, status: u16, message: &str) -> Value {
    let python = match status {
        400 => "BadRequestError",
        404 => "NotFoundError",
        503 => "ServiceUnavailableError",
        _ => "InternalServerError",
    };
    let snake = match (halt, x.kind) {
        (Halt::TooLong(_), LlamaCpp) => "exceed_context_size_error",
        (Halt::NoModel(_), Ollama | Lmdeploy) => "not_found_error",
        (Halt::Overloaded | Halt::Unhealthy, LlamaCpp) => "unavailable_error",
        (Halt::Overloaded, OpenAi) => "requests",
        (_, Ollama) if status >= 500 => "api_error",
        _ if status >= 500 => "server_error",
        _ => "invalid_request_error",
    };
    let flat =
        |name| json!({"object": "error", "message": message, "type": name, "param": null, "code": status});
    let wrapped =
        |name, code| json!({"error": {"message": message, "type": name, "param": null, "code": code}});
    match (x.kind, halt) {
        (Trtllm, Halt::Malformed(_)) | (Triton, _) => json!({"error": message}),
        (Sglang, Halt::Malformed(_)) | (Ollama, _) if !x.is_openai() => json!({"error": message}),
        (Vllm | Nim, _) => wrapped(python, json!(status)),
        (Sglang, _) if !x.is_openai() => {
            json!({"error": {"message": message, "type": snake, "code": status, "retryable": false}})
        }
        (Sglang, _) if x.streaming => json!({"error": flat(python)}),
        (Trtllm, _) if x.streaming => wrapped("server_error", Value::Null),
        (Sglang | Trtllm, _) => flat(python),
        (Lmdeploy, _) if x.streaming => json!({"error": flat(snake)}),
        (Lmdeploy, _) => flat(snake),
        (LlamaCpp, _) => json!({"error": {"code": status, "message": message, "type": snake}}),
        (Tgi, _) if x.streaming && x.is_openai() => {
            json!({"error": {"message": message, "http_status_code": 422}})
        }
        (Tgi, Halt::Overloaded) => json!({"error": message, "error_type": "overloaded"}),
        (Tgi, Halt::Unhealthy) => json!({"error": message, "error_type": "healthcheck"}),
        (Tgi, Halt::Failed) => json!({"error": message, "error_type": "generation"}),
        (Tgi, _) => json!({"error": message, "error_type": "validation"}),
        (Dynamo, _) if x.streaming => {
            json!({"error": {"message": message, "type": "internal_server_error", "code": status}})
        }
        (Dynamo, _) => {
            let reason = http::StatusCode::from_u16(status).unwrap().canonical_reason();
            json!({"message": message, "type": reason.unwrap_or("Overloaded"), "code": status})
        }
        (OpenAi, Halt::TooLong(_)) => wrapped(snake, json!("context_length_exceeded")),
        (OpenAi, Halt::NoModel(_)) => wrapped(snake, json!("model_not_found")),
        (OpenAi, Halt::Overloaded) => wrapped(snake, json!("rate_limit_exceeded")),
        (OpenAi | Ollama, _) => wrapped(snake, Value::Null),
    }
}

fn tell(x: &mut Exchange, halt: &Halt) -> Answer {
    let (status, message) = status_and_message(x, halt);
    let mut event = body(x, halt, status, &message);
    match (x.kind, halt) {
        (Tgi, Halt::Malformed(_)) => {
            return x.reply(
                status,
                format!("Failed to deserialize the JSON body into the target type: {message}"),
            );
        }
        // The backend's first response sets the status, and is an event all the same.
        (Triton, _) if status == 500 => x.begin(status)?,
        _ if !x.streaming => return x.reply(status, event),
        (Sglang, Halt::Overloaded | Halt::Failed) if !x.is_openai() => {
            let reason =
                json!({"type": "abort", "message": message, "status_code": status, "err_type": null});
            event = json!({"text": "", "output_ids": [], "meta_info": {"id": "0", "finish_reason": reason}});
        }
        (Ollama, _) if x.is_openai() => {
            let choice = json!({"index": 0, "delta": {"content": ""}, "finish_reason": null});
            event = json!({"id": "chatcmpl-0", "object": "chat.completion.chunk", "model": "", "choices": [choice]});
        }
        _ => {}
    }
    x.send(event)?;
    let terminators = match x.kind {
        Trtllm => 2,
        Vllm | Nim | Sglang | Lmdeploy | Dynamo => 1,
        Tgi => x.is_openai().into(),
        LlamaCpp | Ollama | Triton | OpenAi => 0,
    };
    (0..terminators).try_for_each(|_| x.send("[DONE]"))
}
