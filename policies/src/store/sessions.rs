//! The people who are signed in to the dashboard. Only the digests of their cookies are stored.

use std::time::Duration;

use roundhouse_api::Error;
use serde_json::json;

use super::sql::{Lane, Statement};
use super::{Store, random_hex, unavailable};
use crate::Person;
use crate::calendar::now;
use crate::digest::digest;

/// A person's oldest sessions end when they have more than this.
const MAX_SESSIONS: usize = 20;

impl Store {
    /// Returns the secret that stands for the session.
    pub async fn begin_session(&self, person: &Person, life: Duration) -> Result<String, Error> {
        let secret = random_hex(32).map_err(unavailable)?;
        let values = vec![
            digest(&secret).to_hex().as_str().into(),
            (*person.subject).into(),
            (*person.name).into(),
            json!(person.claim).to_string().as_str().into(),
            (now() + life.as_millis() as i64).into(),
        ];
        let surplus = format!(
            "DELETE FROM roundhouse_sessions WHERE subject = $1 AND expires <= (SELECT expires FROM roundhouse_sessions
            WHERE subject = $1 ORDER BY expires DESC LIMIT 1 OFFSET {MAX_SESSIONS})"
        );
        let statements = vec![
            Statement::once("INSERT INTO roundhouse_sessions VALUES ($1, $2, $3, $4, $5)", values),
            Statement::once(&surplus, vec![(*person.subject).into()]),
        ];
        self.transact(statements).await.map_err(unavailable)?;
        Ok(secret)
    }

    /// `None` if the session has ended.
    pub async fn session(&self, secret: &str) -> Result<Option<Person>, Error> {
        let sql = "SELECT subject, name, claim FROM roundhouse_sessions WHERE digest = $1 AND expires > $2";
        let values = vec![digest(secret).to_hex().as_str().into(), now().into()];
        let _turn = self.session_turn.lock().await;
        let rows = self.query(Lane::Quick, sql, values).await.map_err(unavailable)?;
        Ok(rows.first().map(|row| Person {
            subject: row[0].text().into(),
            name: row[1].text().into(),
            claim: serde_json::from_str(row[2].text()).unwrap_or_default(),
        }))
    }

    pub async fn end_session(&self, secret: &str) -> Result<(), Error> {
        self.delete_sessions("digest = $1", &digest(secret).to_hex()).await
    }

    /// `person` is a subject, or a name in any letter case.
    pub(super) async fn end_sessions_of(&self, person: &str) -> Result<(), Error> {
        self.delete_sessions("subject = $1 OR lower(name) = lower($1)", person).await
    }

    async fn delete_sessions(&self, condition: &str, value: &str) -> Result<(), Error> {
        let delete = Statement::once(
            &format!("DELETE FROM roundhouse_sessions WHERE {condition}"),
            vec![value.into()],
        );
        self.transact(vec![delete]).await.map(drop).map_err(unavailable)
    }
}
