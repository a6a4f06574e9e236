//! The tools of a Responses request. To the model they are all functions.

use std::collections::HashMap;

use roundhouse_api::Error;
use serde_json::{Value, json};

use crate::decode_context::DecodeContext;
use crate::fields::Field;
use crate::tools::{self, MAX_TOOLS};

/// A request's tools as plain functions, with what is needed to report each call in the client's terms.
#[derive(Default)]
pub(super) struct ToolSet {
    pub(super) tools: Vec<Value>,
    /// By the name that the model sees.
    pub(super) origins: HashMap<String, Origin>,
}

/// How the client declared a tool that the model knows as a plain function.
pub(super) struct Origin {
    pub(super) name: String,
    pub(super) namespace: Option<String>,
    /// It takes free text, which the model writes as the argument `input`.
    pub(super) is_custom: bool,
}

impl ToolSet {
    pub(super) fn read(
        &mut self,
        list: Field,
        namespace: Option<&str>,
        context: &mut DecodeContext,
    ) -> Result<(), Error> {
        list.list(0..=MAX_TOOLS, |field| self.tool(field, namespace, context)).map(drop)
    }

    /// Reads the tools of an item of the input. Each replaces an earlier one of its name.
    pub(super) fn add(&mut self, list: Field, context: &mut DecodeContext) -> Result<(), Error> {
        let mut added = Self::default();
        added.read(list, None, context)?;
        let is_replaced = |tool: &Value| {
            tool["function"]["name"].as_str().is_some_and(|name| added.origins.contains_key(name))
        };
        self.tools.retain(|tool| !is_replaced(tool));
        self.tools.extend(added.tools);
        self.origins.extend(added.origins);
        tools::check_count(&self.tools)
    }

    fn tool(
        &mut self,
        field: Field,
        namespace: Option<&str>,
        context: &mut DecodeContext,
    ) -> Result<(), Error> {
        let path = field.path.clone();
        let mut fields = field.object()?;
        match &*fields.require("type")?.string()? {
            "namespace" if namespace.is_none() => {
                let name = tools::name(&mut fields)?;
                self.read(fields.require("tools")?, Some(&name), context)?;
                context.hints(&mut fields, &["description"]);
            }
            kind @ ("function" | "custom") => {
                let name = tools::name(&mut fields)?;
                let is_custom = kind == "custom";
                let seen_as = namespace.map_or(name.clone(), |namespace| tools::qualified(namespace, &name));
                let mut tool = tools::flat(seen_as.clone(), &mut fields, "parameters")?;
                if is_custom {
                    let mut input = json!({"type": "string"});
                    if let Some(format) =
                        fields.take("format").filter(|format| format.value["type"] == "grammar")
                    {
                        // The model is shown it, and not held to it.
                        let text_of = |key: &str| format.value[key].as_str().unwrap_or_default();
                        input["description"] =
                            format!("Text in this {} grammar:\n{}", text_of("syntax"), text_of("definition"))
                                .into();
                        context.ignore(format.path);
                    }
                    tool["function"]["parameters"] =
                        json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
                }
                context.hints(&mut fields, &["defer_loading", "output_schema"]);
                self.tools.push(tool);
                self.origins
                    .insert(seen_as, Origin { name, namespace: namespace.map(str::to_owned), is_custom });
            }
            hosted => {
                context.ignore(format!("{path}.{hosted}"));
                return Ok(());
            }
        }
        fields.finish(&mut context.unknown);
        Ok(())
    }
}
