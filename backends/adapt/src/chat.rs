//! A conversation into a prompt, and what that tells of the reply to come.

use roundhouse_api::{Conversation, Error};

use crate::Model;
use crate::files::Files;
use crate::syntax::{CallFormat, Opening, Syntax, Thought};

impl Model {
    /// The template's output, with the marks of the shield in it.
    pub(crate) fn render(
        &self,
        files: &Files,
        conversation: &Conversation,
    ) -> Result<(String, Syntax), Error> {
        let missing =
            || Error::unsupported("messages", "this model has no chat template; send it a plain prompt");
        let (template, shield) = (files.template.as_ref().ok_or_else(missing)?, &files.tokenizer.shield);
        let format = self.call_format();
        let mut chat = template.manners.fit(conversation, format);
        let prefill = std::mem::take(&mut chat.prefill);
        if !prefill.is_empty() {
            chat.template_variables.insert("enable_thinking".into(), false.into());
        }
        let mut text = template.render(&chat, shield)?;

        let (thought, end) = (self.thought(), text.trim_end());
        let is_off = chat.template_variables.get("enable_thinking").is_some_and(|thinks| thinks == false);
        let mut opening = match thought {
            Some(thought) if end.ends_with(thought.open) => Opening::Thinking,
            Some(Thought::ANALYSIS) => Opening::WillThink,
            // A template without the switch may be that of a model which only has a sibling that thinks.
            Some(Thought::THINK)
                if template.knows_switch && !is_off && !end.ends_with(Thought::THINK.close) =>
            {
                if template.manners.thought.is_some() { Opening::WillThink } else { Opening::Free }
            }
            _ => Opening::Free,
        };
        if !prefill.is_empty() {
            let open = thought.filter(|_| opening == Opening::Thinking);
            text.extend(open.iter().flat_map(|thought| [thought.close, thought.gap]));
            text.extend([format.answer(), &shield.mark(&prefill, &[])]);
            opening = Opening::Answering;
        }
        Ok((text, Syntax { format, thought, opening }))
    }

    fn call_format(&self) -> CallFormat {
        let template = self.files.as_ref().and_then(|files| files.template.as_ref());
        self.settings.tool_format.or_else(|| template?.manners.format).unwrap_or(CallFormat::Plain)
    }

    /// How the model marks its reasoning, if it has any that is to be set apart.
    pub(crate) fn thought(&self) -> Option<Thought> {
        if self.call_format() == CallFormat::Harmony {
            return Some(Thought::ANALYSIS);
        }
        let files = self.files.as_ref().filter(|_| !self.settings.keeps_reasoning)?;
        let is_token = |thought: &Thought| files.tokenizer.id(thought.open).is_some();
        files.template.as_ref()?.manners.thought.or_else(|| Thought::TAGGED.into_iter().find(is_token))
    }
}
