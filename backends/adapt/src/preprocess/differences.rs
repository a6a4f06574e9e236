//! Compares an engine's own template and defaults with ours, to warn of what an application would notice when
//! it moves behind the gateway.

use roundhouse_api::{Backend, Capabilities, Conversation, Level, Message, Prompt, RenderedPrompt, Sampling};

use crate::Model;
use crate::preprocess::detokenize::detokenize;

const GREETING: &str = "Hello";

impl Model {
    /// Each way in which the engine's own template or defaults differ from this model's, as a clause.
    pub async fn differences(&self, backend: &dyn Backend, capabilities: &Capabilities) -> Vec<String> {
        let engine_defaults = backend.engine_defaults(capabilities, GREETING).await;
        let mut found = Vec::from_iter(self.template_difference(engine_defaults.prompt, capabilities));
        if let Some(advice) = engine_defaults.ignores_grammars {
            found.push(format!(
                "ignores grammars, so structured output and forced calls are refused: {advice}"
            ));
        }

        let mut theirs = engine_defaults.defaults.over(Sampling::default());
        match (engine_defaults.follows_generation_config, &self.files) {
            (true, Some(files)) => theirs = files.defaults.unwrap_or_default().over(theirs),
            (true, None) => found.push("takes its own defaults from generation_config.json, which cannot be compared without a `tokenizer`".into()),
            (false, _) => {}
        }
        // Engines keep these in single precision.
        let pairs = theirs.values().into_iter().zip(self.defaults.over(Sampling::default()).values());
        let pairs = pairs.map(|((name, theirs), (_, ours))| (name, theirs as f32, ours as f32));
        let unlike = pairs.filter(|(_, theirs, ours)| theirs != ours);
        let unlike =
            Vec::from_iter(unlike.map(|(name, theirs, ours)| format!("{name} {theirs}, not {ours}")));
        if !unlike.is_empty() {
            found.push(format!(
                "has other defaults of its own: {}; set the model's `defaults` to keep them",
                unlike.join("; ")
            ));
        }
        found
    }

    fn template_difference(
        &self,
        theirs: Option<RenderedPrompt>,
        capabilities: &Capabilities,
    ) -> Option<String> {
        let messages = vec![Message { content: GREETING.into(), ..Message::default() }];
        let conversation = Conversation { messages, ..Conversation::default() };
        let files = self.files.as_ref()?;
        let level = self.level(&Prompt::Chat(conversation.clone()), capabilities).ok()?;
        if level == Level::Chat {
            return None;
        }
        let template = files.template.as_ref()?;
        let tokenizer = &files.tokenizer;
        let ours = template.render(&conversation, &tokenizer.escaper).ok()?;
        let ids = tokenizer.encode_rendered(&ours).ok()?;
        if level == Level::Text && !ids.starts_with(&tokenizer.opening) {
            return Some("puts a BOS token before each prompt, and the model's template has none".into());
        }
        let Some(theirs) = theirs else {
            return capabilities.levels[1..]
                .contains(&Level::Chat)
                .then(|| "did not show its own chat template, so that was not compared".into());
        };
        let quoted = |text: String| format!("{:?}", format!("{text:.500}"));
        let theirs = match theirs {
            // An engine leaves out the BOS that its tokenizer will add.
            RenderedPrompt::Text(text)
                if text == ours || detokenize(files, &tokenizer.opening).text + &text == ours =>
            {
                return None;
            }
            RenderedPrompt::Tokens(theirs) if theirs == ids => return None,
            RenderedPrompt::Count(count) if count == ids.len() => return None,
            RenderedPrompt::Text(text) => quoted(text),
            RenderedPrompt::Tokens(theirs) => quoted(detokenize(files, &theirs).text),
            RenderedPrompt::Count(count) => format!("{count} tokens"),
        };
        Some(format!(
            "has another chat template of its own: of {GREETING:?} it makes {theirs}, and Roundhouse makes the {} tokens \
             {ours:?}; set the model's `chat_template`, or `level = \"chat\"`, to keep the engine's",
            ids.len()
        ))
    }
}
