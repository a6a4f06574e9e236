//! `roundhouse keys`.

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use roundhouse_policies::{AuditRecord, KeyFilter, KeySettings, NewKey, Table};
use roundhouse_server::report::ReportFormat;
use roundhouse_server::settings_json::change_key_settings;
use serde_json::{Map, Value, json};

use super::quota::{QuotaFlags, is_none};
use super::{Opened, Output, Source, print};

/// The arguments of `roundhouse keys`.
#[derive(Args)]
pub struct Keys {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Action {
    /// Make a key, and print it: it cannot be shown again. Limits that it lacks are the tenant's `per_key`
    Create {
        #[arg(long, value_name = "NAME")]
        tenant: String,
        /// The person whose key it is, such as their email address
        #[arg(long, value_name = "PERSON")]
        owner: Option<String>,
        #[command(flatten)]
        settings: SettingFlags,
    },
    /// List the stored keys, without the keys themselves
    List {
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
        /// Only this person's, by their email address or their OIDC subject
        #[arg(long, value_name = "PERSON")]
        owner: Option<String>,
    },
    /// Change a key's name, expiry or limits
    Update {
        /// As `keys list` shows it
        id: String,
        #[command(flatten)]
        settings: SettingFlags,
    },
    /// Revoke a key, or all of a person's; every replica refuses them within 5 s
    Revoke {
        /// As `keys list` shows it
        #[arg(required_unless_present = "owner", conflicts_with_all = ["owner", "tenant"])]
        id: Option<String>,
        /// All keys of this person, by their email address or their OIDC subject
        #[arg(long, value_name = "PERSON")]
        owner: Option<String>,
        /// With --owner, only those in this tenant
        #[arg(long, value_name = "NAME")]
        tenant: Option<String>,
    },
}

#[derive(Args)]
struct SettingFlags {
    /// What the key is for
    #[arg(long)]
    name: Option<String>,
    /// A span such as 90d or 12h, a date, an RFC 3339 time, or `none`
    #[arg(long, value_name = "WHEN")]
    expires: Option<String>,
    #[command(flatten)]
    quota: QuotaFlags,
}

impl SettingFlags {
    fn fields(self) -> Result<Map<String, Value>> {
        let mut fields = self.quota.fields()?;
        fields.extend(self.name.map(|name| ("name".into(), name.into())));
        fields.extend(self.expires.map(|when| ("expires".into(), json!((!is_none(&when)).then_some(when)))));
        Ok(fields)
    }
}

impl Keys {
    pub async fn run(self) -> Result<()> {
        let opened = self.source.open().await?;
        let store = &opened.store;
        let output = self.output;
        match self.action {
            Action::Create { tenant, owner, settings } => {
                let fields = settings.fields()?;
                let settings = checked(&opened, &tenant, KeySettings::default(), &fields).await?;
                let key =
                    store.create_key(NewKey { tenant, owner_name: owner.clone(), owner, settings }).await?;
                // The key alone is on standard output, for a script to take.
                if let ReportFormat::Table = output.format() {
                    eprintln!(
                        "Made the key with the id {}. It is shown only this once:",
                        key.first("id").text()
                    );
                    print(&format!("{}\n", key.first("key").text()))?;
                } else {
                    output.print_row(&key)?;
                }
                opened.audit(record("create_key", &key, Some(fields))).await
            }
            Action::List { tenant, owner } => output
                .print_list(&store.keys(&KeyFilter { tenant, owner, ..KeyFilter::default() }, None).await?),
            Action::Update { id, settings } => {
                let fields = settings.fields()?;
                ensure!(!fields.is_empty(), "name a setting to change, such as --tokens-per-day");
                let key = store.key(&KeyFilter::by_id(id.trim())).await?;
                let settings =
                    checked(&opened, key.first("tenant").text(), KeySettings::of(&key.rows[0]), &fields)
                        .await?;
                let key = store.change_key(id.trim(), &settings).await?;
                opened.audit(record("change_key", &key, Some(fields))).await?;
                output.print_row(&key)
            }
            Action::Revoke { owner: Some(owner), tenant, .. } => {
                let keys = store.revoke_keys_of(owner.trim(), tenant.clone()).await?;
                let changes =
                    Some(json!({"revoked": Vec::from_iter(keys.rows.iter().map(|row| row[0].text()))}));
                if keys.rows.is_empty() {
                    eprintln!("`{owner}` has no key that is not revoked.");
                }
                opened
                    .audit(AuditRecord {
                        action: "revoke_keys",
                        tenant,
                        subject: owner,
                        changes,
                        ..AuditRecord::default()
                    })
                    .await?;
                output.print_list(&keys)
            }
            Action::Revoke { id, .. } => {
                let key = store.revoke_key(id.unwrap_or_default().trim()).await?;
                opened.audit(record("revoke_key", &key, None)).await?;
                output.print_row(&key)
            }
        }
    }
}

/// Applies `fields`. If a config has been read, the result is checked against the key's tenant.
async fn checked(
    opened: &Opened,
    tenant: &str,
    mut settings: KeySettings,
    fields: &Map<String, Value>,
) -> Result<KeySettings> {
    change_key_settings(&mut settings, fields)?;
    if opened.config.is_some() {
        let (rules, _) = opened.rules().await?;
        let found = rules.tenant(tenant).with_context(|| {
            format!("there is no tenant `{tenant}`; add [tenants.{tenant}] to the config, or use `roundhouse tenants create`")
        })?;
        found.check_quota(&settings.quota, &rules.models())?;
    }
    Ok(settings)
}

fn record(action: &'static str, key: &Table, fields: Option<Map<String, Value>>) -> AuditRecord {
    AuditRecord {
        action,
        tenant: Some(key.first("tenant").text().into()),
        subject: key.first("id").text().into(),
        changes: fields.map(Into::into),
        ..AuditRecord::default()
    }
}
