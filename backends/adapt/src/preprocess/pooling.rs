//! Prepares texts for embedding or reranking, and checks the vectors that an engine returns for them.

use std::sync::Arc;

use roundhouse_api::{
    Backend, Capabilities, Encoding, Error, ErrorKind, Event, Level, Passage, Prompt, Request, RequestKind,
    work,
};

use crate::Model;
use crate::estimate::{Measure, Ratios};
use crate::preprocess::detokenize::detokenize;
use crate::preprocess::encoder_input::EncoderInputFormat;
use crate::preprocess::files::ModelFiles;
use crate::preprocess::prompts::{LARGEST_CONTEXT, check_size};

const NEEDS_TOKENIZER: &str = "a number of tokens needs the model to have a `tokenizer`";

/// The tokenized texts of an embedding or rerank request. An error is kept until an engine for that task is
/// found, since a model of the wrong kind is the more useful thing to report.
pub(crate) struct PoolingInputs(Result<Arc<[Passage]>, Error>);

impl PoolingInputs {
    pub(crate) fn read(model: &Model, request: &Request, all_capabilities: &[Arc<Capabilities>]) -> Self {
        let contexts = all_capabilities
            .iter()
            .map(|capabilities| model.context(capabilities).unwrap_or(LARGEST_CONTEXT));
        // What is cut has to fit them all.
        let most = request.truncate.map(|most| contexts.clone().fold(most, usize::min));
        let context = contexts.max().unwrap_or(0);
        let query = match query(model, request) {
            Ok(query) => query,
            Err(error) => return Self(Err(error)),
        };
        let passage = |prompt: &Prompt| match (prompt, &model.files) {
            (_, None) if request.prompt_name.is_some() => Err(Error::unsupported(
                "prompt_name",
                "prompts come with the model's `tokenizer`, and it has none",
            )),
            (Prompt::Tokens(_), _) if request.prompt_name.is_some() => {
                Err(Error::invalid("prompt_name", "applies to texts, and not to token ids"))
            }
            (_, None) if request.truncate.is_some_and(|most| most < usize::MAX) => {
                Err(Error::unsupported("truncate_prompt_tokens", NEEDS_TOKENIZER))
            }
            // No token is shorter than a byte.
            (Prompt::Text(text), None)
                if request.max_document_tokens.is_some_and(|most| text.len() > most) =>
            {
                Err(Error::unsupported("max_tokens_per_doc", NEEDS_TOKENIZER))
            }
            (Prompt::Text(text), None) => Ok(Passage { text: text.clone(), ..Passage::default() }),
            (Prompt::Text(text), Some(files)) => {
                query.iter().try_for_each(|query| check_size(files, "query", query, context))?;
                let format = files.encoder_input.get(request.prompt_name.as_deref())?;
                let text = if query.is_some() { format.cased(text) } else { format.prompted(text, false) };
                let text = match request.max_document_tokens {
                    Some(tokens) => first_tokens(files, &text, tokens.min(context))?,
                    None => &text,
                };
                match most {
                    Some(most) => start_of(files, format, query.as_deref(), text, most),
                    None => check_size(files, param(request), text, context)
                        .and_then(|()| format.passage(&files.tokenizer, query.as_deref(), text)),
                }
            }
            (Prompt::Tokens(ids), Some(files)) if model.settings.allow_token_ids => {
                let ids = &ids[..ids.len().min(most.unwrap_or(usize::MAX))];
                let size = files.tokenizer.size();
                if let Some(id) = ids.iter().find(|id| **id as usize >= size) {
                    return Err(Error::invalid(
                        "input",
                        format!("has the token id {id}; this model's are below {size}"),
                    ));
                }
                let plain = Vec::from_iter(ids.iter().copied().filter(|id| !files.tokenizer.is_special(*id)));
                Ok(Passage {
                    text: detokenize(files, &plain).text,
                    ids: ids.into(),
                    second_part: ids.len(),
                    prompt_len: 0,
                })
            }
            _ => Err(Error::invalid(
                "input",
                "has token ids, which are likely another model's; send text (in LangChain, pass \
                 `check_embedding_ctx_length=False`), or have the operator set the model's `allow_token_ids`",
            )),
        };
        Self(
            request
                .prompts
                .iter()
                .map(|prompt| work::check_cancelled().and_then(|()| passage(prompt)))
                .collect(),
        )
    }

    /// Returns the job for an engine with these capabilities, and its number of prompt tokens.
    pub(crate) fn prepare(
        &self,
        model: &Model,
        request: &Request,
        capabilities: &Arc<Capabilities>,
    ) -> Result<(Encoding, usize), Error> {
        let passages = self.0.clone()?;
        let query = query(model, request)?;
        let context = model.context(capabilities).unwrap_or(usize::MAX);
        if let Some((place, passage)) =
            passages.iter().enumerate().find(|(_, passage)| passage.ids.len() > context)
        {
            let param = param(request);
            let tokens = passage.ids.len();
            let message = format!(
                "This model's maximum context length is {context} tokens, but `{param}[{place}]` comes to {tokens} tokens"
            );
            return Err(Error {
                excess: Some((tokens, context)),
                ..Error::new(ErrorKind::ContextLength, message).about(param)
            });
        }
        if passages.iter().any(|passage| passage.ids.is_empty()) && capabilities.levels == [Level::Tokens] {
            return Err(Error::invalid(param(request), "must yield at least one token in each text"));
        }
        let estimate = |prompt: &Prompt| {
            let mut measure = Measure::of_prompt(prompt);
            query.iter().for_each(|query| measure.add_text(query));
            Ratios::default().estimate(&measure)
        };
        let prompt_tokens = match model.files {
            Some(_) => passages.iter().map(|passage| passage.ids.len()).sum(),
            None => request.prompts.iter().map(estimate).sum(),
        };
        let encoding = Encoding {
            capabilities: capabilities.clone(),
            query,
            passages,
            adapter: model.settings.adapter.clone(),
            forwarded: request.forwarded.clone(),
            may_truncate: request.truncate.is_some(),
            trace: request.trace.clone(),
            id: roundhouse_api::JobId::of(&request.id, 0),
        };
        Ok((encoding, prompt_tokens))
    }
}

fn query(model: &Model, request: &Request) -> Result<Option<Arc<str>>, Error> {
    let RequestKind::Rerank(query) = &request.kind else { return Ok(None) };
    let Some(files) = &model.files else { return Ok(Some(query.clone())) };
    let format = files.encoder_input.get(request.prompt_name.as_deref())?;
    Ok(Some(format.prompted(query, true).into()))
}

fn param(request: &Request) -> &'static str {
    if request.kind == RequestKind::Embed { "input" } else { "documents" }
}

/// Cuts a long text to a start that still has over `most` tokens, so that not all of it need be tokenized.
fn roughly_cut<'a>(files: &ModelFiles, mut text: &'a str, most: usize) -> Result<&'a str, Error> {
    while let half = &text[..text.floor_char_boundary(text.len() / 2)]
        && files.tokenizer.far_beyond(half, most)?.is_some()
    {
        text = half;
    }
    Ok(text)
}

/// The start of `text` that its first `most` tokens spell.
fn first_tokens<'a>(files: &ModelFiles, text: &'a str, most: usize) -> Result<&'a str, Error> {
    let text = roughly_cut(files, text, most)?;
    let spans = files.tokenizer.spans(text, false)?.spans;
    let end = spans.get(most).map_or(text.len(), |span| span.start);
    Ok(&text[..text.floor_char_boundary(end)])
}

/// As much of `text` as comes to `most` tokens, with the query and the special tokens.
fn start_of(
    files: &ModelFiles,
    format: &EncoderInputFormat,
    query: Option<&str>,
    text: &str,
    most: usize,
) -> Result<Passage, Error> {
    let tokenizer = &files.tokenizer;
    let mut text = roughly_cut(files, text, most)?;
    loop {
        let passage = format.passage(tokenizer, query, text)?;
        let excess = passage.ids.len().saturating_sub(most);
        if excess == 0 {
            return Ok(passage);
        } else if text.is_empty() {
            let message = format!(
                "This model's maximum context length, or the request's limit, of {most} tokens leaves no room for a text"
            );
            return Err(Error::new(ErrorKind::ContextLength, message));
        }
        // The shorter text may be split otherwise, so it is counted again.
        let spans = tokenizer.spans(text, false)?.spans;
        let end = spans.len().checked_sub(excess).map_or(0, |kept| spans[kept].start);
        text = &text[..text.floor_char_boundary(end.min(text.len() - 1))];
    }
}

pub(crate) async fn encode(
    backend: &dyn Backend,
    job: &Encoding,
    planned_tokens: usize,
) -> Result<[Event; 2], Error> {
    let vectors = backend.encode(job.clone()).await?;
    let width = if job.query.is_some() { 1 } else { vectors.rows.first().map_or(0, Vec::len) };
    let is_sound = |row: &Vec<f32>| row.len() == width && row.iter().all(|value| value.is_finite());
    if width == 0 || vectors.rows.len() != job.passages.len() || !vectors.rows.iter().all(is_sound) {
        return Err(Error::new(
            ErrorKind::BadBackend,
            "the engine did not give a vector of numbers for each text",
        ));
    }
    let is_counted = job.passages.iter().any(|passage| !passage.ids.is_empty());
    let prompt_tokens = if is_counted { planned_tokens } else { vectors.tokens.unwrap_or(planned_tokens) };
    Ok([Event::Prefilled { prompt_tokens, cached_tokens: 0 }, Event::Vectors(vectors.rows)])
}
