//! The two addresses by which a browser signs in through the OIDC provider, and the cookies that it keeps.

use std::time::Duration;

use http::StatusCode;
use http::header::{COOKIE, HOST, SET_COOKIE};
use http::request::Parts;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use roundhouse_api::{Error, ErrorKind};
use roundhouse_policies::AuditRecord;
use roundhouse_protocols::Response;
use serde::Deserialize;

use crate::App;
use crate::admin::Call;

const SESSION: &str = "roundhouse_session";
const TICKET: &str = "roundhouse_sign_in";
/// Tells the page why a sign-in failed. In the address, anybody could make a link that says anything.
const PROBLEM: &str = "roundhouse_problem";
/// How long somebody may take at the provider.
const TICKET_LIFE: Duration = Duration::from_secs(600);
/// Another site can make a browser send a cookie, but not this header.
const FROM_THE_DASHBOARD: &str = "x-requested-with";

/// A step of a sign-in, with what it needs of the request's head.
pub(crate) struct SignIn {
    redirect_url: String,
    /// The provider's answer, and the browser's ticket. `None` at the beginning.
    answer: Option<(String, Option<String>)>,
}

/// What the provider adds to the address that it sends the browser back to.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    code: String,
    state: String,
    error: Option<String>,
}

fn cookie<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    let all = request
        .headers
        .get_all(COOKIE)
        .iter()
        .flat_map(|header| header.as_bytes().split(|byte| *byte == b';'));
    all.filter_map(|pair| str::from_utf8(pair).ok())
        .find_map(|pair| pair.trim().strip_prefix(name)?.strip_prefix('='))
}

/// The secret of the dashboard's session, if the request comes from the dashboard.
pub(crate) fn session(request: &Parts) -> Option<&str> {
    cookie(request, SESSION).filter(|_| request.headers.contains_key(FROM_THE_DASHBOARD))
}

pub(crate) fn forget_session(response: Response) -> Response {
    with_cookie(response, format!("{SESSION}=; Path=/admin; Max-Age=0"))
}

fn with_cookie(mut response: Response, cookie: String) -> Response {
    if let Ok(cookie) = cookie.try_into() {
        response.headers.append(SET_COOKIE, cookie);
    }
    response
}

fn redirect(to: &str) -> Response {
    let response = Response::empty("text/plain").with("location", to).with("cache-control", "no-store");
    Response { status: StatusCode::SEE_OTHER, ..response }
}

impl SignIn {
    pub(crate) fn new(app: &App, request: &Parts, has_tls: bool, is_callback: bool) -> Self {
        let header = |name: &str| request.headers.get(name)?.to_str().ok();
        // The provider takes only the addresses that are registered with it, so a forged host leads nowhere.
        let own_url = || {
            let is_secure =
                has_tls || header("x-forwarded-proto").is_some_and(|scheme| scheme.starts_with("https"));
            let host = request.uri.authority().map(|authority| authority.as_str()).or(header(HOST.as_str()));
            format!("{}://{}/ui/callback", if is_secure { "https" } else { "http" }, host.unwrap_or_default())
        };
        let answer =
            || (request.uri.query().unwrap_or_default().into(), cookie(request, TICKET).map(Into::into));
        Self {
            redirect_url: app.policy_state.identity.redirect_url().unwrap_or_else(own_url),
            answer: is_callback.then(answer),
        }
    }

    pub(crate) async fn respond(self, app: &App, call: &Call<'_>) -> Response {
        let outcome = match &self.answer {
            None => self.begin(app).await,
            Some((query, ticket)) => self.finish(app, call, query, ticket.as_deref()).await,
        };
        outcome.unwrap_or_else(|error| {
            let problem = utf8_percent_encode(&error.message, NON_ALPHANUMERIC);
            with_cookie(redirect("/ui"), format!("{PROBLEM}={problem}; Path=/ui; Max-Age=60; SameSite=Lax"))
        })
    }

    fn secret_cookie(&self, name: &str, value: &str, path: &str, life: Duration) -> String {
        let secure = if self.redirect_url.starts_with("https:") { "; Secure" } else { "" };
        format!("{name}={value}; Path={path}; Max-Age={}; HttpOnly; SameSite=Lax{secure}", life.as_secs())
    }

    async fn begin(&self, app: &App) -> Result<Response, Error> {
        let (provider, ticket) = app.policy_state.identity.begin_sign_in(&self.redirect_url).await?;
        Ok(with_cookie(redirect(&provider), self.secret_cookie(TICKET, &ticket, "/ui/callback", TICKET_LIFE)))
    }

    async fn finish(
        &self,
        app: &App,
        call: &Call<'_>,
        query: &str,
        ticket: Option<&str>,
    ) -> Result<Response, Error> {
        let refused = |message: String| Error::new(ErrorKind::Unauthorized, message);
        let state = &app.policy_state;
        let answer: Answer = serde_urlencoded::from_str(query).unwrap_or_default();
        let ticket = ticket
            .ok_or_else(|| refused("the sign-in took over 10 minutes, or began at another address".into()))?;
        if let Some(code) = answer.error {
            let code =
                String::from_iter(code.chars().filter(|c| c.is_ascii_lowercase() || *c == '_').take(40));
            return Err(refused(format!("the provider did not sign you in ({code})")));
        }
        let (person, life) =
            state.identity.finish_sign_in(ticket, &answer.state, &answer.code, &self.redirect_url).await?;
        let session = state.store.begin_session(&person, life).await?;
        app.audit(AuditRecord {
            actor: person.name,
            action: "sign_in",
            subject: person.subject.to_string(),
            result: "done",
            peer: call.peer.map(|peer| peer.ip().to_string()),
            request_id: Some(call.id.into()),
            ..AuditRecord::default()
        });
        let response = with_cookie(redirect("/ui"), self.secret_cookie(SESSION, &session, "/admin", life));
        Ok(with_cookie(response, self.secret_cookie(TICKET, "", "/ui/callback", Duration::ZERO)))
    }
}
