//! Finds the model that a client means, since TGI's and Ollama's clients do not always send its name.

use roundhouse_api::{Error, Request, Task};

use crate::Catalog;

/// Replaces a name that is no model's with the model that TGI's or Ollama's clients mean by it.
///
/// This holds on every route, since those clients also use OpenAI's.
pub fn resolve_model_name(catalog: &dyn Catalog, request: &mut Request) -> Result<(), Error> {
    if catalog.find(&request.model).is_some() {
        return Ok(());
    }
    if let Some(name) = without_default_tag(&request.model)
        && catalog.find(name).is_some()
    {
        request.model = name.to_owned();
    } else if is_placeholder(&request.model) {
        request.model = default_model(catalog, request.kind.task())?;
    }
    Ok(())
}

/// Ollama's clients add this tag to a name that has none.
fn without_default_tag(name: &str) -> Option<&str> {
    name.strip_suffix(":latest")
}

/// TGI serves one model, so its clients name none, or call it what they like.
fn is_placeholder(name: &str) -> bool {
    ["", "tgi", "dummy"].contains(&name)
}

/// The tenant's default; or else a model that is called `tgi`; or else the only one that could be meant.
fn default_model(catalog: &dyn Catalog, mut task: Option<Task>) -> Result<String, Error> {
    let unnamed = match catalog.default_model() {
        Ok(name) => return Ok(name),
        Err(error) => error,
    };
    let mut models = catalog.allowed_models();
    if task.is_none() && models.len() > 1 {
        task = Some(Task::Generate);
    }
    models.retain(|name| {
        let Some(model) = catalog.find(name) else { return false };
        let info = model.info();
        !info.is_adapter && info.task.zip(task).is_none_or(|(offered, asked)| offered == asked)
    });
    match models.iter().position(|name| name == "tgi" || models.len() == 1) {
        Some(index) => Ok(models.swap_remove(index)),
        None => {
            let advice =
                ", unless the tenant has a `default_model`, or there is one model, or one called `tgi`";
            Err(Error { message: unnamed.message + advice, ..unnamed })
        }
    }
}
