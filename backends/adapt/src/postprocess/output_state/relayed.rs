//! Handles a reply from an engine that applies the template and parses tool calls itself. Engines number and
//! name their calls unreliably, so the pieces are sorted into calls again here.

use std::sync::Arc;

use roundhouse_api::{Error, ErrorKind, ToolCallDelta};

use super::{Call, Delta, OutputState};
use crate::format::parse::{CompiledFormat, Parser};
use crate::format::{OutputSyntax, ReplyStart};
use crate::preprocess::constraints::OutputConstraints;
use crate::preprocess::validator::unmet;

/// How an engine identified a tool call, to tell whether its next piece belongs to the same call.
#[derive(Clone, Default)]
pub(super) struct EngineLabel {
    index: Option<usize>,
    pub(super) id: String,
    name: String,
}

impl OutputState {
    /// For a reply at chat level. Reasoning that the engine leaves in the content is taken out, by the markers
    /// of `format`.
    pub(crate) fn relayed(constraints: Arc<OutputConstraints>, format: Option<Arc<CompiledFormat>>) -> Self {
        let parser = |format| Parser::new(&OutputSyntax { format, start: ReplyStart::Free }, [].into());
        Self { parser: format.map(parser), ..Self::plain(constraints) }
    }

    pub(crate) fn relay(&mut self, piece: ToolCallDelta, deltas: &mut Vec<Delta>) -> Result<(), Error> {
        let ToolCallDelta { index, id, name, arguments, .. } = piece;
        // Some engines repeat the name in each piece, and some give every call the same number and no id.
        let is_other = |Call { label, is_whole, .. }: &Call| {
            name != label.name
                || index.zip(label.index).is_some_and(|(new, old)| new != old)
                || if id.is_empty() {
                    *is_whole
                } else {
                    id != label.id || (*is_whole && !arguments.is_empty())
                }
        };
        let opens = !name.is_empty() && self.call.as_ref().is_none_or(is_other);
        if self.constraints.tools.is_empty() {
            return Err(unmet("tool_choice", "it made a call, and could make none"));
        } else if opens && self.constraints.single_call && !self.ids.is_empty() {
            return self.close_call(deltas);
        } else if opens {
            // Text that was held back for a mark came before the call.
            if let Some(parser) = &mut self.parser {
                parser.end(true);
            }
            self.follow(deltas, false)?;
            self.open_call(name.clone(), EngineLabel { index, id, name }, deltas)?;
        }
        let strays = match &self.call {
            Some(call) => index.zip(call.label.index).is_some_and(|(new, old)| new < old),
            None => self.ids.is_empty(),
        };
        if strays && !arguments.is_empty() {
            return Err(Error::new(
                ErrorKind::BadBackend,
                "the engine sent arguments that belong to no open call",
            ));
        }
        self.arguments(arguments, deltas);
        Ok(())
    }
}
