//! The session variables that values depend on. A connection reset restores the server's global ones, so they are read
//! when the connection opens and set again after each reset.

use mysql_async::{Conn, Error, Value as Cell, prelude::Queryable};

/// What a statement of the plugin can change.
#[derive(Clone)]
pub struct Settings {
    /// `SYSTEM` is followed by the abbreviation of the server's zone.
    pub time_zone_name: String,
    pub is_strict: bool,
}

/// What stays the same while a connection is open.
pub struct Profile {
    pub initial_settings: Settings,
    pub setup_statement: String,
    pub max_decimal_scale: usize,
}

struct Variables {
    time_zone: String,
    system_time_zone: String,
    sql_mode: String,
    server_collation: String,
    version: String,
}

impl Variables {
    async fn read(conn: &mut Conn) -> Result<Self, Error> {
        let query = "SELECT @@time_zone, @@system_time_zone, @@sql_mode, @@collation_server, VERSION()";
        let row: Option<[Option<Vec<u8>>; 5]> =
            conn.query_first::<(_, _, _, _, _), _>(query).await?.map(|(a, b, c, d, e)| [a, b, c, d, e]);
        let [time_zone, system_time_zone, sql_mode, server_collation, version] =
            row.unwrap_or_default().map(|bytes| String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned());
        Ok(Variables { time_zone, system_time_zone, sql_mode, server_collation, version })
    }

    fn to_settings(&self) -> Settings {
        let time_zone_name = match self.time_zone.as_str() {
            "SYSTEM" => format!("SYSTEM {}", self.system_time_zone),
            name => name.into(),
        };
        Settings { time_zone_name, is_strict: self.sql_mode.contains("STRICT_") }
    }
}

impl Settings {
    pub async fn read(conn: &mut Conn) -> Result<Self, Error> {
        Ok(Variables::read(conn).await?.to_settings())
    }
}

impl Profile {
    /// `time_zone` overrides the server's.
    pub async fn read(conn: &mut Conn, time_zone: Option<&str>) -> Result<Self, Error> {
        let mut variables = Variables::read(conn).await?;
        match time_zone {
            // A name needs the server's time zone tables, which are empty by default.
            Some("UTC") => variables.time_zone = "+00:00".into(),
            Some(name) => variables.time_zone = name.into(),
            None => {}
        }
        let quote = |text: &str| Cell::from(text).as_sql(true);
        let mut setup_statement = "SET NAMES utf8mb4".to_owned();
        if variables.server_collation.starts_with("utf8mb4_") {
            setup_statement += &format!(" COLLATE {}", quote(&variables.server_collation));
        }
        // Without `autocommit`, the next reset would roll back a statement that was run outside a transaction.
        let (time_zone, sql_mode) = (quote(&variables.time_zone), quote(&variables.sql_mode));
        setup_statement += &format!(", autocommit = 1, time_zone = {time_zone}, sql_mode = {sql_mode}");
        Ok(Profile {
            initial_settings: variables.to_settings(),
            setup_statement,
            max_decimal_scale: if variables.version.contains("MariaDB") { 38 } else { 30 },
        })
    }
}
