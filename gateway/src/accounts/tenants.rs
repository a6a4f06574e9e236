//! `roundhouse tenants`.

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use roundhouse_policies::{AuditRecord, Cell, ColumnType, Table, Tenant};
use roundhouse_server::report::ReportFormat;
use roundhouse_server::settings_json::describe_tenant;
use serde_json::{Map, Value, json};

use super::quota::{QuotaFlags, is_none, toml_value};
use super::{Output, Source, print};

/// These have columns of their own in a table. The others are shown together.
const COLUMNS: [&str; 10] = [
    "name",
    "source",
    "models",
    "requests_per_minute",
    "tokens_per_minute",
    "max_concurrent",
    "tokens_per_day",
    "tokens_per_month",
    "cost_per_day",
    "cost_per_month",
];

/// The arguments of `roundhouse tenants`.
#[derive(Args)]
pub struct Tenants {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Action {
    /// Make a tenant in the store; every replica serves it within 5 s
    Create {
        name: String,
        #[command(flatten)]
        settings: SettingFlags,
    },
    /// List the tenants of the config and of the store
    List,
    /// Change a stored tenant's settings; those that are not named stay
    Update {
        name: String,
        #[command(flatten)]
        settings: SettingFlags,
    },
    /// Remove a stored tenant, and revoke its keys; its usage stays
    #[command(alias = "delete")]
    Remove { name: String },
}

#[derive(Args)]
struct SettingFlags {
    /// A label for reports, such as cost_centre=4711; NAME=none takes it away
    #[arg(long, value_name = "NAME=TEXT")]
    label: Vec<String>,
    /// Any other key of [tenants.NAME], such as weight=2 or per_key.tokens_per_day=50000; KEY=none takes it away
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    #[command(flatten)]
    quota: QuotaFlags,
}

impl SettingFlags {
    fn fields(&self) -> Result<Map<String, Value>> {
        let mut fields = self.quota.fields()?;
        for label in &self.label {
            let (name, text) = label.split_once('=').context("--label takes NAME=TEXT")?;
            insert(&mut fields, &["labels", name.trim()], json!((!is_none(text)).then_some(text.trim())));
        }
        for setting in &self.set {
            let (key, text) = setting.split_once('=').context("--set takes KEY=VALUE")?;
            // The middle of `end_users.ann@example.com.tokens_per_day` or `per_model.gpt-4.1.max_concurrent` is one name.
            let mut path = Vec::from_iter(key.trim().splitn(2, '.'));
            if let [table, rest] = path[..]
                && let Some((name, last)) = rest.rsplit_once('.')
            {
                path = vec![table, name, last];
            }
            let value =
                if is_none(text) { Value::Null } else { toml_value(text).unwrap_or(text.trim().into()) };
            insert(&mut fields, &path, value);
        }
        Ok(fields)
    }
}

fn insert(fields: &mut Map<String, Value>, path: &[&str], value: Value) {
    match path {
        [] => {}
        [last] => drop(fields.insert((*last).into(), value)),
        [first, rest @ ..] => {
            let mut table = fields.get(*first).and_then(Value::as_object).cloned().unwrap_or_default();
            insert(&mut table, rest, value);
            fields.insert((*first).into(), table.into());
        }
    }
}

impl Tenants {
    pub async fn run(self) -> Result<()> {
        let opened = self.source.open().await?;
        let is_list = matches!(self.action, Action::List);
        ensure!(
            is_list || opened.config.is_some(),
            "a tenant is checked against the config, so name --config and not --store"
        );
        let (rules, stored) = opened.rules().await?;
        let (action, tenant, fields) = match self.action {
            Action::List => {
                let tenants = rules.tenants();
                return match self.output.format() {
                    ReportFormat::Json => {
                        let data = Value::from_iter(tenants.iter().map(|tenant| describe_tenant(tenant)));
                        print(&format!("{}\n", json!({"object": "list", "data": data})))
                    }
                    _ => self.output.print_list(&table(tenants.iter().map(|tenant| &**tenant))),
                };
            }
            Action::Create { name, settings } => {
                let fields = settings.fields()?;
                ("create_tenant", stored.create(&name, &fields).await?, Some(fields))
            }
            Action::Update { name, settings } => {
                let fields = settings.fields()?;
                ensure!(!fields.is_empty(), "name a setting to change, such as --tokens-per-day");
                ("change_tenant", stored.change(&name, &fields).await?, Some(fields))
            }
            Action::Remove { name } => ("remove_tenant", stored.remove(&name).await?, None),
        };
        let name = tenant.name.to_string();
        let changes = fields.map(Into::into);
        opened
            .audit(AuditRecord {
                action,
                tenant: Some(name.clone()),
                subject: name,
                changes,
                ..AuditRecord::default()
            })
            .await?;
        match self.output.format() {
            ReportFormat::Json => print(&format!("{}\n", describe_tenant(&tenant))),
            _ => self.output.print_list(&table([&tenant].into_iter())),
        }
    }
}

fn table<'a>(tenants: impl Iterator<Item = &'a Tenant>) -> Table {
    let cell = |value: Value| match value {
        Value::Null => Cell::Null,
        Value::Object(fields) if fields.is_empty() => Cell::Null,
        Value::String(text) => Cell::Text(text),
        other => Cell::Text(other.to_string()),
    };
    let row = |tenant| {
        let mut settings = describe_tenant(tenant).as_object().cloned().unwrap_or_default();
        let mut row = Vec::from(COLUMNS.map(|name| cell(settings.shift_remove(name).unwrap_or_default())));
        row.push(cell(settings.into()));
        row
    };
    let columns = Vec::from_iter(COLUMNS.into_iter().chain(["other"]).map(|name| (name, ColumnType::Text)));
    Table::new(&columns, tenants.map(row).collect())
}
