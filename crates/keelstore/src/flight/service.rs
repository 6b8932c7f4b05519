//! Dispatches each Flight SQL call to its handler.

use std::sync::Arc;

use arrow_flight::sql::server::{FlightSqlService, PeekableFlightDataStream};
use arrow_flight::sql::{self, Command};
use arrow_flight::{
    Action, FlightDescriptor, FlightInfo, HandshakeRequest, HandshakeResponse, Ticket,
};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use keelstore_core::{Error, Result};
use keelstore_sql::{Client, Rows};
use tonic::{Request, Response, Status, Streaming};

use super::batches::{Incoming, Messages};
use super::statements::{Handle, info_with};
use super::{Flight, status};

type Answer<T> = Result<Response<T>, Status>;
type Asked = Request<FlightDescriptor>;
type Put = Request<PeekableFlightDataStream>;

fn answer<T>(result: Result<T>) -> Answer<T> {
    result.map(Response::new).map_err(status)
}

impl Flight {
    /// With `holds_writes`, its writes are held until a sync.
    pub fn client(&self, holds_writes: bool) -> Result<Arc<Client>, Error> {
        let client = self.services.sql.client(self.login.clone(), holds_writes);
        client.present_as(keelstore_sql::Presentation::Arrow);
        self.settings
            .apply_to(&client)
            .inspect_err(|error| client.note_refusal("SET ROLE", error))?;
        Ok(client)
    }

    fn incoming(&self, request: Put) -> Incoming {
        Incoming::new(request.into_inner(), &self.services.engine)
    }

    async fn list(&self, command: Command) -> Answer<FlightInfo> {
        answer(info_with(Rows::of(self.metadata(command).await.map_err(status)?)).await)
    }
}

#[tonic::async_trait]
impl FlightSqlService for Flight {
    type FlightService = Self;

    async fn do_handshake(
        &self,
        request: Request<Streaming<HandshakeRequest>>,
    ) -> Answer<BoxStream<'static, Result<HandshakeResponse, Status>>> {
        // Clients require a token even when authentication is off.
        let token = self.login.as_ref().and_then(|login| self.services.logins.token(login));
        // A client with an API token goes on with it, so that it can still expire.
        let given = request
            .metadata()
            .get("authorization")
            .and_then(|it| it.to_str().ok()?.split_once(' '));
        let given = given.filter(|_| self.login.as_ref().is_some_and(|it| it.token.is_some()));
        let token =
            token.or(given.map(|it| it.1.trim().to_owned())).unwrap_or_else(|| "none".to_owned());
        let header = format!("Bearer {token}").parse().expect("it is base64");
        let first = HandshakeResponse { protocol_version: 0, payload: token.into() };
        let mut response = Response::new(stream::iter([Ok(first)]).boxed());
        response.metadata_mut().insert("authorization", header);
        Ok(response)
    }

    async fn get_flight_info_statement(
        &self,
        it: sql::CommandStatementQuery,
        _: Asked,
    ) -> Answer<FlightInfo> {
        answer(self.info(Handle::new(it.query)).await)
    }

    async fn get_flight_info_prepared_statement(
        &self,
        it: sql::CommandPreparedStatementQuery,
        _: Asked,
    ) -> Answer<FlightInfo> {
        answer(self.info(Handle::read(&it.prepared_statement_handle).map_err(status)?).await)
    }

    async fn do_get_statement(
        &self,
        it: sql::TicketStatementQuery,
        _: Request<Ticket>,
    ) -> Answer<Messages> {
        answer(self.fetch(it.statement_handle).await)
    }

    async fn do_put_statement_update(
        &self,
        it: sql::CommandStatementUpdate,
        put: Put,
    ) -> Result<i64, Status> {
        self.update(Handle::new(it.query), self.incoming(put)).await.map_err(status)
    }

    async fn do_put_statement_ingest(
        &self,
        it: sql::CommandStatementIngest,
        put: Put,
    ) -> Result<i64, Status> {
        self.ingest(it, self.incoming(put)).await.map_err(status)
    }

    async fn do_action_create_prepared_statement(
        &self,
        it: sql::ActionCreatePreparedStatementRequest,
        _: Request<Action>,
    ) -> Result<sql::ActionCreatePreparedStatementResult, Status> {
        self.prepare(it.query).await.map_err(status)
    }

    async fn do_put_prepared_statement_query(
        &self,
        it: sql::CommandPreparedStatementQuery,
        put: Put,
    ) -> Result<sql::DoPutPreparedStatementResult, Status> {
        let handle = Handle::read(&it.prepared_statement_handle).map_err(status)?;
        let bound = self.bind(handle, self.incoming(put)).await.map_err(status)?;
        Ok(sql::DoPutPreparedStatementResult { prepared_statement_handle: Some(bound) })
    }

    async fn do_put_prepared_statement_update(
        &self,
        it: sql::CommandPreparedStatementUpdate,
        put: Put,
    ) -> Result<i64, Status> {
        let handle = Handle::read(&it.prepared_statement_handle).map_err(status)?;
        self.update(handle, self.incoming(put)).await.map_err(status)
    }

    async fn do_action_close_prepared_statement(
        &self,
        _: sql::ActionClosePreparedStatementRequest,
        _: Request<Action>,
    ) -> Result<(), Status> {
        Ok(())
    }

    async fn get_flight_info_catalogs(
        &self,
        it: sql::CommandGetCatalogs,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetCatalogs(it)).await
    }

    async fn get_flight_info_schemas(
        &self,
        it: sql::CommandGetDbSchemas,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetDbSchemas(it)).await
    }

    async fn get_flight_info_tables(
        &self,
        it: sql::CommandGetTables,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetTables(it)).await
    }

    async fn get_flight_info_table_types(
        &self,
        it: sql::CommandGetTableTypes,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetTableTypes(it)).await
    }

    async fn get_flight_info_sql_info(
        &self,
        it: sql::CommandGetSqlInfo,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetSqlInfo(it)).await
    }

    async fn get_flight_info_primary_keys(
        &self,
        it: sql::CommandGetPrimaryKeys,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetPrimaryKeys(it)).await
    }

    async fn get_flight_info_exported_keys(
        &self,
        it: sql::CommandGetExportedKeys,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetExportedKeys(it)).await
    }

    async fn get_flight_info_imported_keys(
        &self,
        it: sql::CommandGetImportedKeys,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetImportedKeys(it)).await
    }

    async fn get_flight_info_cross_reference(
        &self,
        it: sql::CommandGetCrossReference,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetCrossReference(it)).await
    }

    async fn get_flight_info_xdbc_type_info(
        &self,
        it: sql::CommandGetXdbcTypeInfo,
        _: Asked,
    ) -> Answer<FlightInfo> {
        self.list(Command::CommandGetXdbcTypeInfo(it)).await
    }

    async fn register_sql_info(&self, _: i32, _: &sql::SqlInfo) {}
}
