//! The tools of a Responses request. To the model they are all functions.

use std::collections::HashMap;

use roundhouse_api::Error;
use serde_json::{Value, json};

use crate::wire::fields::Field;
use crate::wire::reading::Reading;
use crate::wire::tools::{self, MAX_TOOLS};

#[derive(Default)]
pub(super) struct Toolbox {
    pub(super) tools: Vec<Value>,
    /// By the name that the model sees.
    pub(super) origins: HashMap<String, Origin>,
}

pub(super) struct Origin {
    pub(super) name: String,
    pub(super) namespace: Option<String>,
    /// It takes free text, which the model writes as the argument `input`.
    pub(super) is_custom: bool,
}

impl Toolbox {
    pub(super) fn read(
        &mut self,
        list: Field,
        namespace: Option<&str>,
        reading: &mut Reading,
    ) -> Result<(), Error> {
        list.list(0..=MAX_TOOLS, |field| self.tool(field, namespace, reading)).map(drop)
    }

    fn tool(&mut self, field: Field, namespace: Option<&str>, reading: &mut Reading) -> Result<(), Error> {
        let (path, mut fields) = (field.path.clone(), field.object()?);
        match &*fields.require("type")?.string()? {
            "namespace" if namespace.is_none() => {
                let name = tools::name(&mut fields)?;
                self.read(fields.require("tools")?, Some(&name), reading)?;
                reading.hints(&mut fields, &["description"]);
            }
            kind @ ("function" | "custom") => {
                let (name, is_custom) = (tools::name(&mut fields)?, kind == "custom");
                let seen_as = namespace.map_or(name.clone(), |namespace| tools::qualified(namespace, &name));
                let mut tool = tools::flat(seen_as.clone(), &mut fields, "parameters")?;
                if is_custom {
                    let mut input = json!({"type": "string"});
                    if let Some(format) =
                        fields.take("format").filter(|format| format.value["type"] == "grammar")
                    {
                        // The model is shown it, and not held to it.
                        let said = |key: &str| format.value[key].as_str().unwrap_or_default();
                        input["description"] =
                            format!("Text in this {} grammar:\n{}", said("syntax"), said("definition"))
                                .into();
                        reading.ignore(format.path);
                    }
                    tool["function"]["parameters"] =
                        json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
                }
                reading.hints(&mut fields, &["defer_loading", "output_schema"]);
                self.tools.push(tool);
                self.origins
                    .insert(seen_as, Origin { name, namespace: namespace.map(str::to_owned), is_custom });
            }
            hosted => {
                reading.ignore(format!("{path}.{hosted}"));
                return Ok(());
            }
        }
        fields.finish(&mut reading.unknown);
        Ok(())
    }
}
