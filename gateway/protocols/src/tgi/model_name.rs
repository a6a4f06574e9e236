//! TGI serves one model, so its clients name none, or call it what they like.

use roundhouse_api::{Error, Task};

use crate::Catalog;

pub(crate) fn is_placeholder(name: &str) -> bool {
    ["", "tgi", "dummy"].contains(&name)
}

/// The tenant's default; or else a model that is called `tgi`; or else the only one that could be meant.
pub(crate) fn default_model(catalog: &dyn Catalog, mut task: Option<Task>) -> Result<String, Error> {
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
