//! Renders a conversation into a prompt, and works out from that prompt how the reply will be written.

use roundhouse_api::{Cause, Conversation, Error};

use crate::Model;
use crate::preprocess::files::ModelFiles;
use crate::preprocess::syntax::{CallFormat, OutputSyntax, ReasoningMarkers, ReplyStart};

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
        let template = files.template.as_ref().ok_or_else(missing)?;
        let escaper = &files.tokenizer.escaper;
        let format = self.call_format();
        let mut chat = template.capabilities.fit(conversation, format);
        let prefill = std::mem::take(&mut chat.prefill);
        if !prefill.is_empty() {
            chat.template_variables.insert("enable_thinking".into(), false.into());
        }
        let mut text = template.render(&chat, escaper)?;

        let thought = self.thought();
        let end = text.trim_end();
        let is_off = chat.template_variables.get("enable_thinking").is_some_and(|thinks| thinks == false);
        let mut opening = match thought {
            Some(thought) if end.ends_with(thought.open) => ReplyStart::Thinking,
            Some(ReasoningMarkers::ANALYSIS) => ReplyStart::WillThink,
            // A template without the switch may be that of a model which only has a sibling that thinks.
            Some(ReasoningMarkers::THINK)
                if template.has_thinking_switch
                    && !is_off
                    && !end.ends_with(ReasoningMarkers::THINK.close) =>
            {
                if template.capabilities.thought.is_some() { ReplyStart::WillThink } else { ReplyStart::Free }
            }
            _ => ReplyStart::Free,
        };
        if !prefill.is_empty() {
            if opening == ReplyStart::Thinking
                && let Some(thought) = thought
            {
                text.extend([thought.close, thought.gap]);
            }
            text.extend([format.answer(), &escaper.mark(&prefill, &[])]);
            opening = ReplyStart::Answering;
        }
        Ok((text, OutputSyntax { format, thought, opening }))
    }

    fn call_format(&self) -> CallFormat {
        let template = self.files.as_ref().and_then(|files| files.template.as_ref());
        self.settings.tool_format.or_else(|| template?.capabilities.format).unwrap_or(CallFormat::Plain)
    }

    /// How the model marks its reasoning, if it has any that is to be set apart.
    pub(crate) fn thought(&self) -> Option<ReasoningMarkers> {
        if self.call_format() == CallFormat::Harmony {
            return Some(ReasoningMarkers::ANALYSIS);
        }
        if self.settings.keeps_reasoning {
            return None;
        }
        let files = self.files.as_ref()?;
        let is_token = |thought: &ReasoningMarkers| files.tokenizer.id(thought.open).is_some();
        files
            .template
            .as_ref()?
            .capabilities
            .thought
            .or_else(|| ReasoningMarkers::TAGGED.into_iter().find(is_token))
    }
}
