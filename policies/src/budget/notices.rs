//! Tells the log and the alerts when a budget is nearly spent, and when it ends.

use std::sync::{Arc, Mutex};

use foldhash::{HashMap, HashSet};
use roundhouse_api::KeyProfile;
use serde_json::json;

use super::Holder;
use super::accounts::BudgetLimit;
use crate::{Alert, Alerts, Day, locked};

/// The share of a budget at which the first alert comes.
const NEARLY: f64 = 0.8;
/// In a day, about their keys. A member can make keys that are spent at once.
const MAX_ALERTS_OF_A_MEMBER: usize = 20;

#[derive(Clone, Copy, Hash, PartialEq, Eq)]
enum Stage {
    Nearly,
    /// It has refused a request although most of it is left. Its real end is still to be told.
    TooSmall,
    Ended,
}

/// Remembers what this process has told today. The store sees to it that no alert is sent twice.
pub(super) struct Notices {
    alerts: Arc<Alerts>,
    told: Mutex<Told>,
}

#[derive(Default)]
struct Told {
    day: Option<Day>,
    /// By the budget's name and its limit, so that one which is raised is watched again.
    stages: HashSet<(Arc<str>, i64, Stage)>,
    /// The alerts about each member's keys.
    by_owner: HashMap<Arc<str>, usize>,
}

/// A budget, how much of it is spent, and who is spending it.
#[derive(Clone, Copy)]
pub(super) struct Level<'a> {
    pub(super) tenant: &'a str,
    pub(super) key: Option<&'a KeyProfile>,
    pub(super) budget: &'a BudgetLimit,
    pub(super) spent: i64,
}

impl Notices {
    pub(super) fn new(alerts: Arc<Alerts>) -> Self {
        Self { alerts, told: Mutex::default() }
    }

    pub(super) fn note_spending(&self, level: Level) {
        if level.spent > 0 && level.spent as f64 >= NEARLY * level.budget.limit as f64 {
            self.tell(level, Stage::Nearly);
            if level.spent >= level.budget.limit {
                self.tell(level, Stage::Ended);
            }
        }
    }

    /// The budget has refused a request, or cut a reply.
    pub(super) fn note_end(&self, level: Level) {
        self.note_spending(level);
        let is_mostly_left = level.spent < level.budget.limit / 2;
        self.tell(level, if is_mostly_left { Stage::TooSmall } else { Stage::Ended });
    }

    fn tell(&self, level: Level, stage: Stage) {
        let budget = level.budget;
        let mut told = locked(&self.told);
        let today = Some(Day::today());
        if told.day != today {
            *told = Told { day: today, ..Told::default() };
        }
        let has_ended = told.stages.contains(&(budget.name.clone(), budget.limit, Stage::Ended));
        if has_ended || !told.stages.insert((budget.name.clone(), budget.limit, stage)) {
            return;
        }
        if let (Holder::Key(_), Some(owner)) = (&budget.holder, level.key.and_then(|key| key.owner.clone())) {
            let count = told.by_owner.entry(owner).or_default();
            *count += 1;
            if *count > MAX_ALERTS_OF_A_MEMBER {
                return;
            }
        }
        drop(told);
        let is_end_users = matches!(budget.holder, Holder::EndUser(_));
        if stage == Stage::Ended && !is_end_users {
            let holder = budget.holder.kind_and_name().map(|(kind, name)| format!("{kind} {name}"));
            tracing::warn!(tenant = level.tenant, holder, "the budget `{}` has run out", budget.kind.setting);
        }
        if !is_end_users || self.alerts.covers_end_users() {
            self.alerts.raise(alert(level, stage));
        }
    }
}

fn alert(Level { tenant, key, budget, spent }: Level, stage: Stage) -> Alert {
    let owner_name = key.and_then(|key| key.owner_name.as_deref());
    let who = match &budget.holder {
        Holder::Tenant => format!("The tenant {tenant}"),
        Holder::Key(id) => {
            let names = Vec::from_iter(key.and_then(|key| key.name.as_deref()).into_iter().chain(owner_name));
            let names = if names.is_empty() { String::new() } else { format!(" ({})", names.join(", ")) };
            format!("The key {id}{names} of the tenant {tenant}")
        }
        Holder::Member(subject) => format!("{}, of the tenant {tenant},", owner_name.unwrap_or(subject)),
        Holder::EndUser(name) => format!("The end user {name} of the tenant {tenant}"),
    };
    let (happened, threshold, suffix) = match stage {
        Stage::Nearly => ("has used 80% of", json!(NEARLY), "0.8"),
        Stage::TooSmall => ("has sent a request that does not fit in", json!(1), "1-early"),
        Stage::Ended => ("has reached the end of", json!(1), "1"),
    };
    let text = format!(
        "{who} {happened} the budget {}: {} of {} spent. It is renewed on {} at 00:00 UTC.",
        budget.kind.setting,
        budget.format_amount(spent),
        budget.format_amount(budget.limit),
        budget.period.days().1.next(),
    );
    let mut fields = json!({
        "tenant": tenant, "budget": budget.kind.setting, "threshold": threshold,
        "limit": budget.number(budget.limit), "spent": budget.number(spent),
    });
    if let Some((kind, name)) = budget.holder.kind_and_name() {
        fields[kind] = json!(name);
    }
    Alert::new("budget", &format!("{}:{}:{suffix}", budget.name, budget.limit), &text, fields)
}
