//! Renders a conversation into a prompt, and works out from that prompt where the reply starts in its format.

use roundhouse_api::{Cause, Conversation, Error, PromptEnd, Role};

use crate::Model;
use crate::format::{OutputSyntax, ReplyFormat, ReplyStart};
use crate::preprocess::files::ModelFiles;
use crate::preprocess::reply_format::CallSource;
use crate::preprocess::template::ToolPrompt;

impl Model {
    /// Returns the template's output, which still has the escaper's marks, and the syntax of the reply.
    pub(crate) fn render(
        &self,
        files: &ModelFiles,
        conversation: &Conversation,
    ) -> Result<(String, OutputSyntax), Error> {
        let missing = || {
            Error::unsupported("messages", "this model has no chat template; send it a plain prompt")
                .caused_by(Cause::Template)
        };
        let (template, model_format) =
            files.template.as_ref().zip(self.format.as_ref()).ok_or_else(missing)?;
        let findings = &template.findings;
        let asks_to_reason = conversation.reasoning_effort.as_ref().is_some_and(|effort| effort != "none");
        if asks_to_reason && !model_format.can_reason {
            let reason = "this model does not reason, and its chat template has no such setting";
            return Err(Error::unsupported("reasoning_effort", reason));
        }
        let escaper = &files.tokenizer.escaper;
        let syntax = model_format.compiled.description.calls.first().ok_or_else(missing)?;
        let is_plain = model_format.calls == CallSource::Plain;
        let mut chat = findings.history.fit(conversation, ToolPrompt { syntax, is_plain });
        let prefill = std::mem::take(&mut chat.prefill);
        if !prefill.is_empty() {
            chat.template_variables.insert("enable_thinking".into(), false.into());
        }
        findings.controls.apply(&mut chat);
        let mut text = template.render(&chat, escaper)?;

        let is_switched_on = findings.controls.is_switched_on(&chat);
        let compiled = if is_switched_on { &model_format.compiled } else { &model_format.without_thinking };
        let format = &compiled.description;
        // A template without a switch may be that of a model which only has a sibling that thinks.
        let will_think = match findings.controls.switch {
            Some(_) => findings.format.reasoning.is_some() && is_switched_on,
            None => format.reasons_in_a_message(),
        };
        let mut start = match chat.prompt_end {
            PromptEnd::WithinLastMessage => start_within_message(format, &chat),
            PromptEnd::NewTurn | PromptEnd::AfterLastMessage => start_of_turn(format, &text, will_think),
        };
        if !prefill.is_empty() {
            if let (ReplyStart::Thinking, Some(markers)) = (start, &format.reasoning) {
                text.extend([&markers.close[..], &markers.gap]);
            }
            if start != ReplyStart::AnswerOpened {
                text += &format.answer.open;
            }
            text += &escaper.mark(&prefill, &[]);
            start = ReplyStart::Answering;
        }
        Ok((text, OutputSyntax { format: compiled.clone(), start }))
    }

    /// A conversation for an engine that applies the template itself, with the switch and the effort in the
    /// variables that the template reads.
    pub(crate) fn relayed(&self, conversation: &Conversation) -> Conversation {
        let mut chat = conversation.clone();
        let Some(template) = self.files.as_ref().and_then(|files| files.template.as_ref()) else {
            return chat;
        };
        // An engine that takes no variables is given none, and has only the effort.
        let takes_variables = !chat.template_variables.is_empty();
        template.findings.controls.apply(&mut chat);
        if !conversation.template_variables.contains_key("reasoning_effort")
            && let Some(effort) = chat.template_variables.get("reasoning_effort").and_then(|it| it.as_str())
            && chat.reasoning_effort.is_some()
        {
            chat.reasoning_effort = Some(effort.into());
        }
        if !takes_variables {
            chat.template_variables.clear();
        }
        chat
    }
}

fn start_of_turn(format: &ReplyFormat, prompt: &str, will_think: bool) -> ReplyStart {
    let ends_with = |marker: &str| !marker.trim().is_empty() && prompt.trim_end().ends_with(marker.trim());
    match &format.reasoning {
        Some(markers) if ends_with(&markers.open) => ReplyStart::Thinking,
        _ if ends_with(&format.answer.open) => ReplyStart::AnswerOpened,
        Some(markers) if will_think && !ends_with(&markers.close) => ReplyStart::WillThink,
        _ => ReplyStart::Free,
    }
}

/// A message that is continued may have broken off within a thought.
fn start_within_message(format: &ReplyFormat, chat: &Conversation) -> ReplyStart {
    let last = chat.messages.last().filter(|last| last.role == Role::Assistant);
    let is_thinking = last.zip(format.reasoning.as_ref()).is_some_and(|(last, markers)| {
        last.content.trim_start().starts_with(markers.open.trim())
            && !last.content.contains(markers.close.trim())
    });
    if is_thinking { ReplyStart::Thinking } else { ReplyStart::Answering }
}
