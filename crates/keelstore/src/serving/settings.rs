//! The settings that a request carries in a header, since HTTP and Flight have no sessions.

use axum::http::HeaderMap;
use keelstore_core::Result;
use keelstore_sql::Client;

/// Its value has the form of a URL's query, as in `role=seller&app.seller_id=7`.
const HEADER: &str = "keelstore-settings";

#[derive(Default)]
pub struct RequestSettings(pub Vec<(String, String)>);

impl RequestSettings {
    pub fn of(headers: &HeaderMap) -> Self {
        let all = headers.get_all(HEADER).iter();
        Self(all.flat_map(|it| url::form_urlencoded::parse(it.as_bytes()).into_owned()).collect())
    }

    pub fn apply_to(&self, client: &Client) -> Result<()> {
        self.0.iter().try_for_each(|(name, value)| client.set(name, value))
    }
}
