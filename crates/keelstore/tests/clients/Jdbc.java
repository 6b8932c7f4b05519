import java.io.StringReader;
import java.math.BigDecimal;
import java.sql.*;
import java.time.*;
import java.util.*;
import org.postgresql.PGConnection;

/** PostgreSQL's JDBC driver, in a zone that is not UTC. */
public class Jdbc {
  static void expect(Object found, Object expected) {
    if (!Objects.deepEquals(found, expected)) throw new AssertionError(found + " is not " + expected);
  }

  /** The named columns of each row, or all of them. */
  static String rows(ResultSet rows, String... names) throws SQLException {
    var all = new StringJoiner("; ");
    while (rows.next()) {
      var row = new StringJoiner(" ");
      for (var name : names) row.add(rows.getString(name));
      for (int c = 1; names.length == 0 && c <= rows.getMetaData().getColumnCount(); c++) {
        row.add(rows.getString(c));
      }
      all.add(row.toString());
    }
    return all.toString();
  }

  public static void main(String[] arguments) throws Exception {
    TimeZone.setDefault(TimeZone.getTimeZone("Asia/Tokyo"));
    var env = System.getenv();
    var url = "jdbc:postgresql://%s:%s/keelstore?sslmode=verify-full&sslrootcert=%s"
        .formatted(env.get("PGHOST"), env.get("PGPORT"), env.get("PGSSLROOTCERT"));
    try (var db = DriverManager.getConnection(url, env.get("PGUSER"), env.get("PGPASSWORD"))) {
      db.createStatement().execute("""
          CREATE TABLE j (k BIGINT PRIMARY KEY, a TEXT, d DECIMAL(12,2), x REAL, day DATE,
            local TIMESTAMP, at TIMESTAMPTZ, b BYTEA, u UUID, l INT[], f BOOLEAN)""");
      db.createStatement().execute("CREATE VIEW jv AS SELECT k FROM j");
      batches(db);
      values(db);
      cursorsCopyAndTimeouts(db);
      metadata(db.getMetaData());
    }
  }

  static final Timestamp TIME = Timestamp.valueOf("2026-03-04 05:06:07.123456");
  static final UUID ID = UUID.fromString("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11");

  static void batches(Connection db) throws SQLException {
    var insert = db.prepareStatement("INSERT INTO j VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)");
    db.setAutoCommit(false);
    for (int k = 0; k < 300; k++) {
      insert.setInt(1, k);
      insert.setString(2, k == 0 ? null : "é'" + k);
      insert.setBigDecimal(3, new BigDecimal("-12.345"));
      insert.setDouble(4, 1.5);
      insert.setDate(5, java.sql.Date.valueOf("2026-03-04"));
      insert.setTimestamp(6, TIME);
      insert.setTimestamp(7, TIME);
      insert.setBytes(8, new byte[] {0, -1});
      insert.setObject(9, ID);
      insert.setArray(10, db.createArrayOf("int4", new Integer[] {k, null}));
      insert.setBoolean(11, true);
      insert.addBatch();
    }
    expect(Arrays.stream(insert.executeBatch()).sum(), 300);
    db.commit();

    var delete = db.prepareStatement("DELETE FROM j WHERE k = ?");
    for (int k : new int[] {298, 299, 999}) {
      delete.setLong(1, k);
      delete.addBatch();
    }
    expect(delete.executeBatch(), new int[] {1, 1, 0});
    db.commit();
    db.setAutoCommit(true);

    var bad = db.createStatement();
    bad.addBatch("INSERT INTO j (k) VALUES (1000)");
    bad.addBatch("INSERT INTO j (k) VALUES (NULL)");
    try {
      bad.executeBatch();
      throw new AssertionError("a NULL key was taken");
    } catch (BatchUpdateException error) {
      expect(error.getSQLState(), "23502");
    }
    expect(rows(db.createStatement().executeQuery("SELECT count(*) FROM j")), "298");
  }

  /** After five runs the driver names the statement, and asks for binary values. */
  static void values(Connection db) throws SQLException {
    for (var sql : List.of("SELECT * FROM j WHERE k = ?", "SELECT * FROM j WHERE k + 0 = ?")) {
      var select = db.prepareStatement(sql);
      expect(select.getMetaData().getColumnTypeName(3), "numeric");
      expect(select.getParameterMetaData().getParameterType(1), Types.BIGINT);
      for (int k = 1; k < 10; k++) {
        if (k == 8) db.createStatement().execute("ALTER TABLE j ADD COLUMN c" + sql.length() + " INT");
        select.setLong(1, k);
        var row = select.executeQuery();
        row.next();
        expect(row.getString("a"), "é'" + k);
        expect(row.getBigDecimal("d"), new BigDecimal("-12.35"));
        expect(row.getFloat("x"), 1.5f);
        expect(row.getObject("day", LocalDate.class), LocalDate.of(2026, 3, 4));
        expect(row.getObject("local", LocalDateTime.class), TIME.toLocalDateTime());
        expect(row.getTimestamp("at"), TIME);
        expect(row.getBytes("b"), new byte[] {0, -1});
        expect(row.getObject("u"), ID);
        expect(row.getArray("l").getArray(), new Integer[] {k, null});
        expect(row.getBoolean("f"), true);
      }
    }
  }

  static void cursorsCopyAndTimeouts(Connection db) throws Exception {
    db.setAutoCommit(false);
    var statement = db.createStatement();
    statement.setFetchSize(7);
    var endless = statement.executeQuery("SELECT * FROM generate_series(1, 1000000000000)");
    for (long n = 1; n < 30; n++) {
      endless.next();
      expect(endless.getLong(1), n);
      expect(rows(db.createStatement().executeQuery("SELECT 1")), "1");
    }
    db.setAutoCommit(true);

    var copy = db.unwrap(PGConnection.class).getCopyAPI();
    expect(copy.copyIn("COPY j (k, a) FROM STDIN CSV", new StringReader("500,x\n501,\n")), 2L);
    statement.setQueryTimeout(1);
    try {
      statement.executeQuery("SELECT max(value % 7) FROM generate_series(1, 1000000000000)");
      throw new AssertionError("it has ended");
    } catch (SQLException error) {
      expect(error.getSQLState(), "57014");
    }
    expect(db.isValid(10), true);
    expect(db.getTransactionIsolation(), Connection.TRANSACTION_READ_COMMITTED);
    expect(db.getSchema(), "public");
  }

  static void metadata(DatabaseMetaData meta) throws SQLException {
    expect(rows(meta.getCatalogs()), "keelstore");
    expect(rows(meta.getSchemas(null, "pub%"), "TABLE_SCHEM"), "public");
    var tables = meta.getTables(null, "public", "j%", new String[] {"TABLE", "VIEW"});
    expect(rows(tables, "TABLE_NAME", "TABLE_TYPE"), "j TABLE; jv VIEW");
    var columns = meta.getColumns(null, "public", "j", "_");
    expect(
        rows(columns, "COLUMN_NAME", "TYPE_NAME", "IS_NULLABLE"),
        "k int8 NO; a text YES; d numeric YES; x float4 YES; b bytea YES; u uuid YES; l _int4 YES; f bool YES");
    expect(rows(meta.getColumns(null, null, "j", "d"), "COLUMN_SIZE", "DECIMAL_DIGITS"), "12 2");
    expect(rows(meta.getPrimaryKeys(null, "public", "j"), "COLUMN_NAME", "KEY_SEQ", "PK_NAME"), "k 1 j_pkey");
    expect(rows(meta.getIndexInfo(null, "public", "j", true, true), "INDEX_NAME", "COLUMN_NAME"), "j_pkey k");
    expect(rows(meta.getBestRowIdentifier(null, "public", "j", 0, false), "COLUMN_NAME"), "k");
    expect(rows(meta.getImportedKeys(null, "public", "j")), "");
    expect(rows(meta.getProcedures(null, "public", "%")), "");
    expect(rows(meta.getTypeInfo(), "TYPE_NAME").contains("timestamptz"), true);
    expect(meta.getMaxColumnNameLength(), 255);
    meta.getSQLKeywords();
  }
}
