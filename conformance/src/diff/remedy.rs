//! Turns the causes that `diff` found into the lines of Roundhouse's config that would remove them.

use serde_json::json;

use super::cause::Cause;
use super::defaults::Difference;

const ENGINES_OWN: &str = "level = \"chat\"";
const FALLBACK: &str = "# fallbacks = [\"BACKEND\"]";

/// The lines for `model`, the new server's. They are valid TOML: a line that needs the user's own value is a comment.
pub(super) fn config(model: &str, causes: &[Cause], defaults: &[Difference]) -> Vec<String> {
    let mut lines = Vec::new();
    for Difference { name, old_value, .. } in defaults {
        lines.push(match old_value {
            Some(value) => format!("defaults.{name} = {value}"),
            None if *name == "max_tokens" => "# `max_tokens` has no setting; clients must send it.".into(),
            None => format!("# defaults.{name} = the old server's, which was not found exactly"),
        });
    }
    for cause in causes {
        if *cause == Cause::Defaults && !defaults.is_empty() {
            continue;
        }
        let (advice, line) = remedy(*cause);
        lines.push(format!("# For {}: {advice}", cause.name()));
        if let Some(line) = line
            && !lines.iter().any(|earlier| earlier == line)
        {
            lines.push(line.into());
        }
    }
    if !lines.is_empty() {
        // A JSON string is a TOML key too.
        lines.insert(0, format!("[models.{}]", json!(model)));
    }
    lines
}

/// What to do about a cause, and the line that does it, if one can.
fn remedy(cause: Cause) -> (&'static str, Option<&'static str>) {
    let (advice, line) = match cause {
        Cause::Grammar => {
            return ("there is no setting. Roundhouse enforces each format, and checks the reply.", None);
        }
        Cause::Template => (
            "let the engine apply its own, or name the old server's as `chat_template = \"FILE\"`.",
            ENGINES_OWN,
        ),
        Cause::Reporting => ("let the engine parse its replies. Finish reasons stay OpenAI's.", ENGINES_OWN),
        Cause::Defaults => ("take those of the model's generation_config.json.", "# defaults = \"model\""),
        Cause::CutPrompt => ("Roundhouse never cuts one. Add a backend with a larger context.", FALLBACK),
        Cause::Weights => ("use the old server's weights and quantisation.", "# backends = [\"BACKEND\"]"),
        Cause::Tokenizer => ("name the tokenizer that the old server has.", "# tokenizer = \"MODEL\""),
        Cause::Refusal => ("add a backend that serves what is refused.", FALLBACK),
    };
    (advice, Some(line))
}
