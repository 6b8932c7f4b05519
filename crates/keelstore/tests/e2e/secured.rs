//! TLS and SASL to a real broker, and the client's other settings.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::support::broker::{Broker, reserve_address};
use crate::support::programs::stdout;
use crate::support::registry::Registry;
use crate::support::server::{Server, TABLE_T, eventually, tool};
use crate::support::sources::{TOTALS, events, run_page};

/// The example in the docs uses the same password.
const PASSWORD: &str = "open-sesame";
/// Every password in these tests ends in this word.
const SECRET: &str = "sesame";

const CERTIFICATES: &str = "
    new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 2'
    leaf='-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE'
    $new -nodes -subj /CN=ca -keyout ca.key -out ca.pem
    $new -nodes -subj /CN=stranger -keyout stranger.key -out stranger.pem
    $new -nodes -subj /CN=broker -keyout broker.key -out broker.pem $leaf -addext subjectAltName=IP:127.0.0.1
    $new -passout pass:key-sesame -subj /CN=client -keyout client.key -out client.pem $leaf
    cat broker.key broker.pem > keystore.pem";

/// Lets the user read topics, and do nothing else. In particular, it has no right on any group.
const GRANT: &str = "
import sys
from confluent_kafka import admin as a
client = a.AdminClient({'bootstrap.servers': sys.argv[1]})
read = a.AclBinding(a.ResourceType.TOPIC, '*', a.ResourcePatternType.LITERAL, 'User:keelstore', '*',
                    a.AclOperation.READ, a.AclPermissionType.ALLOW)
client.create_acls([read])[read].result()";

struct Secured {
    broker: Broker,
    /// The addresses of the broker's listeners. `sasl` needs a password over TLS, `unencrypted` a
    /// password without TLS, and `mutual` a client certificate.
    sasl: String,
    unencrypted: String,
    mutual: String,
    certificates: TempDir,
}

impl Secured {
    fn start() -> Self {
        let certificates = tempfile::tempdir().unwrap();
        let mut openssl = std::process::Command::new("sh");
        stdout(openssl.args(["-ec", CERTIFICATES]).current_dir(&certificates).output().unwrap());
        let (folder, modules) = (certificates.path().display(), "org.apache.kafka.common.security");
        let scram = format!("sasl.jaas.config={modules}.scram.ScramLoginModule required;");
        let properties = format!(
            "authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer\n\
             super.users=User:ANONYMOUS;User:CN=client\n\
             ssl.keystore.type=PEM\nssl.keystore.location={folder}/keystore.pem\n\
             ssl.truststore.type=PEM\nssl.truststore.location={folder}/ca.pem\n\
             listener.name.ssl.ssl.client.auth=required\n\
             sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512\n\
             listener.name.sasl_plaintext.sasl.enabled.mechanisms=SCRAM-SHA-256,OAUTHBEARER\n\
             listener.name.sasl_plaintext.oauthbearer.connections.max.reauth.ms=60000\n\
             listener.name.sasl_plaintext.oauthbearer.sasl.jaas.config={modules}.oauthbearer.\
             OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\";\n\
             listener.name.sasl_plaintext.scram-sha-256.{scram}\n\
             listener.name.sasl_ssl.scram-sha-256.{scram}\n\
             listener.name.sasl_ssl.scram-sha-512.{scram}\n\
             listener.name.sasl_ssl.plain.sasl.jaas.config={modules}.plain.PlainLoginModule \
             required user_keelstore=\"{PASSWORD}\";\n"
        );
        let users = [256, 512].map(|bits| {
            format!("--add-scram=SCRAM-SHA-{bits}=[name=keelstore,password={PASSWORD}]")
        });
        let (broker, [sasl, unencrypted, mutual]) = Broker::with(
            ["SASL_SSL", "SASL_PLAINTEXT", "SSL"],
            &properties,
            &[&users[0], &users[1]],
        );
        let mut python = std::process::Command::new(tool("python/bin/python"));
        stdout(python.args(["-c", GRANT, &broker.address]).output().unwrap());
        broker.create_topic("secured", 1);
        broker.produce("secured", 0, events(0..10));
        Self { broker, sasl, unencrypted, mutual, certificates }
    }

    fn server(&self) -> Server {
        let files = self.certificates.path().to_str().unwrap();
        let server = Server::with(&["serve", "--data", "data", "--files", files]);
        server.sql(TABLE_T);
        server
    }
}

/// Returns a CREATE SOURCE statement. The names in `settings` lack the `kafka.` prefix.
fn statement(name: &str, brokers: &str, settings: &[(&str, &str)]) -> String {
    let settings: String =
        settings.iter().map(|(name, value)| format!(", \"kafka.{name}\" = '{value}'")).collect();
    let from = format!("brokers = '{brokers}', topic = 'secured'{settings}");
    format!("CREATE SOURCE {name} INTO t FROM KAFKA WITH ({from})")
}

fn login<'a>(mechanism: &'a str, password: &'a str, ca: &'a str) -> [(&'a str, &'a str); 5] {
    [
        ("security.protocol", "SASL_SSL"),
        ("sasl.mechanism", mechanism),
        ("sasl.username", "keelstore"),
        ("sasl.password", password),
        ("ssl.ca.location", ca),
    ]
}

fn expect_no_secret(server: &Server) {
    let tables =
        ["SELECT * FROM system.sources", "SELECT * FROM system.rejects", "SHOW CREATE TABLE t"];
    for shown in
        tables.map(|sql| server.sql(sql).to_string()).into_iter().chain([server.read("log")])
    {
        assert!(!shown.contains(SECRET) && !shown.contains("PRIVATE KEY"), "{shown}");
    }
}

/// The steps share one test, because the broker takes longer to start than all of them together.
#[test]
fn a_secured_broker_is_read() {
    let secured = Secured::start();
    each_way_to_log_in_works_also_after_a_restart(&secured);
    a_refused_login_is_an_outage_that_says_why(&secured);
    oauth_tokens_are_fetched_and_renewed(&secured);
    without_an_authority_of_its_own_a_source_trusts_what_the_server_does(&secured);
    run_page("sources.md", &secured.server(), &secured.broker, |block| {
        block.replace("localhost:9093", &secured.sasl)
    });
}

fn each_way_to_log_in_works_also_after_a_restart(secured: &Secured) {
    let mut server = secured.server();
    for (name, mechanism) in [("a", "PLAIN"), ("b", "SCRAM-SHA-256"), ("c", "SCRAM-SHA-512")] {
        server.sql(&statement(name, &secured.sasl, &login(mechanism, PASSWORD, "ca.pem")));
    }
    let mut settings = login("SCRAM-SHA-256", PASSWORD, "");
    settings[0].1 = "SASL_PLAINTEXT";
    server.sql(&statement("unencrypted", &secured.unencrypted, &settings));
    let [ca, certificate, key] = ["ca.pem", "client.pem", "client.key"]
        .map(|file| fs::read_to_string(secured.certificates.path().join(file)).unwrap());
    let tls = [("security.protocol", "SSL"), ("ssl.key.password", "key-sesame")];
    let inline =
        [("ssl.ca.pem", &*ca), ("ssl.certificate.pem", &certificate), ("ssl.key.pem", &key)];
    let files = [
        ("ssl.ca.location", "ca.pem"),
        ("ssl.certificate.location", "client.pem"),
        ("ssl.key.location", "client.key"),
    ];
    for (name, settings) in [("inline", inline), ("files", files)] {
        server.sql(&statement(name, &secured.mutual, &[&tls[..], &settings].concat()));
    }
    server.wait_for(TOTALS, json!([[10, 60]]));
    assert!(!server.read("log").contains("retrying"), "{}", server.read("log"));
    expect_no_secret(&server);

    server.crash_and_restart();
    server.wait_for("SELECT count(*) FROM system.sources WHERE lag = 0", json!([[6]]));
}

fn without_an_authority_of_its_own_a_source_trusts_what_the_server_does(secured: &Secured) {
    let authority = secured.certificates.path().join("ca.pem");
    let server = Server::under(
        &["env", "-i"],
        &["serve", "--data", "data", "--tls-ca", authority.to_str().unwrap()],
    );
    server.sql(TABLE_T);
    let settings = [&login("PLAIN", PASSWORD, "")[..], &[("group.id", "ours")]].concat();
    server.sql(&statement("s", &secured.sasl, &settings));
    server.wait_for(TOTALS, json!([[10, 10]]));
}

fn oauth_tokens_are_fetched_and_renewed(secured: &Secured) {
    let (server, mut endpoint) = (secured.server(), Registry::start(&["keelstore", PASSWORD]));
    let url = format!("{}/token", endpoint.url);
    let settings = [
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", "OAUTHBEARER"),
        ("sasl.oauthbearer.token.endpoint.url", &url),
        ("sasl.oauthbearer.client.id", "keelstore"),
        ("sasl.oauthbearer.scope", "kafka"),
        ("sasl.oauthbearer.extensions", "cluster=a, pool=b"),
        ("sasl.oauthbearer.client.secret", "shut-sesame"),
    ];
    secured.broker.create_topic("renewed", 1);
    let create =
        |settings| statement("s", &secured.unencrypted, settings).replace("'secured'", "'renewed'");
    server.try_sql(&create(&settings[..6]), json!([])).fails(400, &["client.secret"]);
    server.sql(&create(&settings));
    server.wait_for(
        "SELECT error LIKE '%cannot get a token%401%' FROM system.sources",
        json!([[true]]),
    );
    server.sql(&format!(
        r#"ALTER SOURCE s SET ("kafka.sasl.oauthbearer.client.secret" = '{PASSWORD}')"#
    ));
    // The broker ends a connection whose token has expired, as the first has by now.
    eventually("tokens are renewed", || (endpoint.asked().len() > 2).then_some(()));
    secured.broker.produce("renewed", 0, events(0..4));
    server.wait_for(TOTALS, json!([[4, 4]]));
    assert!(!server.sql("SHOW CREATE SOURCE s").to_string().contains(SECRET));
    expect_no_secret(&server);
}

fn a_refused_login_is_an_outage_that_says_why(secured: &Secured) {
    let server = secured.server();
    let lacking = statement("a", &secured.sasl, &login("PLAIN", PASSWORD, "none.pem"));
    server.try_sql(&lacking, json!([])).fails(400, &["none.pem", "--files"]);
    let sources = [
        ("a", login("PLAIN", "shut-sesame", "ca.pem"), "Authentication failed"),
        ("b", login("SCRAM-SHA-512", "shut-sesame", "ca.pem"), "Authentication failed"),
        ("c", login("SCRAM-SHA-256", PASSWORD, "stranger.pem"), "certificate verify failed"),
    ];
    for (name, settings, _) in &sources {
        server.sql(&statement(name, &secured.sasl, settings));
    }
    for (name, _, cause) in sources {
        let state = format!(
            "SELECT state, error LIKE '%{cause}%' FROM system.sources WHERE name = '{name}'"
        );
        server.wait_for(&state, json!([["running", true]]));
    }
    expect_no_secret(&server);
    assert_eq!(server.sql(TOTALS), json!([[0, null]]));

    let corrected =
        format!(r#""kafka.sasl.password" = '{PASSWORD}', "kafka.ssl.ca.location" = 'ca.pem'"#);
    server.sql(&format!("ALTER SOURCE b SET ({corrected})"));
    server.sql(&format!("ALTER SOURCE c SET ({corrected})"));
    let open = &secured.broker.address;
    server.sql(&format!(
        r#"ALTER SOURCE a SET (brokers = '{open}', "kafka.security.protocol" = '')"#
    ));
    server.wait_for(TOTALS, json!([[10, 30]]));
    expect_no_secret(&server);
}

#[test]
fn settings_outside_the_list_are_refused_and_no_error_shows_a_password() {
    let (server, (_socket, closed)) = (Server::with_table_t(), reserve_address());
    server.sql(&statement("kept", &closed, &[("client.id", "mine")]));
    let refuses = |sql: &str, cause: &str| {
        let answer = server.try_sql(sql, json!([]));
        assert!(!answer.text().contains(SECRET), "{}", answer.text());
        answer.fails(400, &[cause]);
    };
    let listed = "sasl.username";
    for (name, value, cause) in [
        ("plugin.library.paths", "none", listed),
        ("ssl.engine.location", "none", listed),
        ("ssl.providers", "none", listed),
        ("sasl.kerberos.kinit.cmd", "none", listed),
        ("isolation.level", "read_uncommitted", listed),
        ("auto.offset.reset", "latest", listed),
        ("enable.auto.commit", "true", listed),
        ("check.crcs", "false", listed),
        ("debug", "all", listed),
        ("sasl.pasword", PASSWORD, listed),
        ("sasl.mechanism", "GSSAPI", "'PLAIN'"),
        ("security.protocol", "TLS", "security.protocol"),
        ("fetch.max.bytes", "many", "fetch.max.bytes"),
        ("ssl.ca.location", "ca.pem", "--files"),
    ] {
        refuses(&statement("s", &closed, &[("ssl.key.password", PASSWORD), (name, value)]), cause);
        refuses(&format!("ALTER SOURCE kept SET (\"kafka.{name}\" = '{value}')"), cause);
    }
    let sasl = ("security.protocol", "SASL_SSL");
    refuses(&statement("s", &closed, &[sasl, ("sasl.password", PASSWORD)]), "sasl.mechanism");
    refuses(&statement("s", &closed, &[sasl, ("sasl.mechanism", "PLAIN")]), "sasl.username");
    refuses(
        &statement("s", &closed, &[("security.protocol", "SSL"), ("ssl.key.pem", PASSWORD)]),
        "ssl.key.pem",
    );
    refuses(&format!("ALTER SOURCE kept SET (\"kafka.sasl.password\" '{PASSWORD}')"), "=");
    refuses("ALTER SOURCE kept SET (kafka.client.id = 'mine')", "double quotes");
    assert_eq!(server.sql("SELECT name FROM system.sources"), json!([["kept"]]));
    expect_no_secret(&server);
}

#[test]
fn a_syntax_error_shows_no_password() {
    let server = Server::with_table_t();
    for rest in ["= 'a'hush", "= 'a' 'hush'", "= X'hush'", "= 'a', 'hush'", "'hush'"] {
        let answer = server
            .try_sql(&format!(r#"ALTER SOURCE s SET ("kafka.sasl.password" {rest})"#), json!([]));
        assert!(!answer.text().contains("hush"), "{}", answer.text());
        answer.fails(400, &["option"]);
    }
}
