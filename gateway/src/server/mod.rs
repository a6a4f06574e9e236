//! HTTP: the listeners, one exchange on a connection, and the routes.

mod admin;
mod app;
mod browser;
mod listeners;
mod response;
mod routes;
mod session;
mod tls;
mod ui;

pub use self::app::App;
pub use self::listeners::Listeners;
pub use self::response::{Body, Response, header_text};
pub use self::routes::Scope;
pub use self::tls::Certificate;
