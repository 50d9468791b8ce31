//! Turns an insert of many rows into a few inserts of several each, which servers take several times as fast.

use std::borrow::Cow;

use super::{
    driver::{Dialect, Run, measure_content},
    statement::placeholders,
};
use crate::plugin::bindings::sql::Value;

/// Few sizes, so that a connection keeps few prepared statements.
const ROWS_PER_INSERT: [usize; 4] = [256, 32, 4, 1];
/// Below every database's limit.
const MAX_PARAMETERS: usize = 30_000;
/// Below the smallest default of MySQL's `max_allowed_packet`.
const MAX_MERGED_BYTES: usize = 1 << 20;

/// How an insert of several rows treats a row that an insert of that row alone would refuse.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MergeSafety {
    Safe,
    /// MySQL without a strict `sql_mode` stores a default in place of NULL in a `NOT NULL` column.
    CoercesNulls,
    /// MySQL adjusts any invalid value once it has written a row to a table that it cannot roll back.
    Unsafe,
}

pub fn plan<'a>(
    statement: &'a str,
    rows: usize,
    values: &'a [Value],
    dialect: Dialect,
    safety: MergeSafety,
) -> Vec<Run<'a>> {
    let width = values.len() / rows;
    let unmerged = |rows, values| Run { statement: statement.into(), rows, values };
    let may_merge = rows > 1 && dialect != Dialect::Sqlite && safety != MergeSafety::Unsafe;
    let Some(template) = may_merge.then(|| around_tuple(statement, width, dialect)).flatten() else {
        return vec![unmerged(rows, values)];
    };
    let (mut runs, mut start) = (Vec::new(), 0);
    if safety == MergeSafety::CoercesNulls {
        // The first row with NULL in a column is inserted alone. If that succeeds, the column accepts NULL.
        let mut accepts_null = vec![false; width];
        for (index, row) in values.chunks(width).enumerate() {
            let mut is_first_null = false;
            for (value, accepts_null) in row.iter().zip(&mut accepts_null) {
                is_first_null |= matches!(value, Value::Null) && !std::mem::replace(accepts_null, true);
            }
            if is_first_null {
                merge_rows(template, &values[start..index * width], width, dialect, &mut runs);
                runs.push(unmerged(1, row));
                start = (index + 1) * width;
            }
        }
    }
    merge_rows(template, &values[start..], width, dialect, &mut runs);
    runs
}

fn merge_rows<'a>(
    (head, tail): (&str, &str),
    mut values: &'a [Value],
    width: usize,
    dialect: Dialect,
    runs: &mut Vec<Run<'a>>,
) {
    let row_sizes = values.chunks(width).map(|row| row.iter().map(measure_content).sum::<usize>());
    let max_rows =
        (MAX_MERGED_BYTES / row_sizes.fold(1, usize::max)).min(MAX_PARAMETERS / width).clamp(1, ROWS_PER_INSERT[0]);
    // MySQL forgets its prepared statements after each call, so there one of the exact size is cheapest.
    let sizes = if dialect == Dialect::MySql {
        vec![max_rows, values.len() / width % max_rows]
    } else {
        ROWS_PER_INSERT.into()
    };
    for size in sizes.into_iter().filter(|size| (1..=max_rows).contains(size)) {
        let times = values.len() / (size * width);
        if times > 0 {
            let tuples: Vec<_> =
                (0..size).map(|row| format!("({})", placeholders(dialect, row * width, width))).collect();
            let values = values.split_off(..times * size * width).expect("just measured");
            runs.push(Run { statement: Cow::Owned(format!("{head}{}{tail}", tuples.join(","))), rows: times, values });
        }
    }
}

/// The text before and after an insert's one tuple, if that is nothing but its placeholders in order and several
/// tuples certainly mean the same.
fn around_tuple(statement: &str, width: usize, dialect: Dialect) -> Option<(&str, &str)> {
    let upper = statement.to_ascii_uppercase();
    let after_values = upper.rfind("VALUES")? + "VALUES".len();
    let (head, (tuple, tail)) = (&statement[..after_values], statement[after_values..].split_once(')')?);
    let tuple: String = tuple.split_whitespace().collect();
    let ending: Vec<_> = upper[upper.len() - tail.len()..]
        .split(|c: char| c.is_whitespace() || c == ';')
        .filter(|word| !word.is_empty())
        .collect();
    let is_simple = upper.trim_start().starts_with("INSERT")
        && !statement.contains(['\'', '-', '/', '#'])
        && !upper.contains("SELECT");
    let ends_simply = matches!(ending[..], [] | ["ON", "CONFLICT", .., "DO", "NOTHING"]) && !tail.contains(['$', '?']);
    (width > 0 && is_simple && ends_simply && tuple.strip_prefix('(')? == placeholders(dialect, 0, width))
        .then_some((head, tail))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan_nulls(statement: &str, rows: usize, dialect: Dialect) -> Vec<(String, usize)> {
        let values = vec![Value::Null; 2 * rows];
        let runs = plan(statement, rows, &values, dialect, MergeSafety::Safe);
        assert_eq!(runs.iter().map(|run| run.values.len()).sum::<usize>(), values.len());
        runs.into_iter().map(|run| (run.statement.into(), run.rows)).collect()
    }

    /// The number of rows in each statement that is sent.
    fn list_insert_sizes(values: &[Value], safety: MergeSafety) -> Vec<usize> {
        let runs = plan("INSERT INTO t VALUES (?, ?)", values.len() / 2, values, Dialect::MySql, safety);
        runs.iter().flat_map(Run::each_row).map(|row| row.len() / 2).collect()
    }

    #[test]
    fn a_plain_insert_is_merged() {
        let merged = plan_nulls("insert into t(a, b) values ($1, $2) on conflict do nothing", 6, Dialect::Postgres);
        let expected = [("($1,$2),($3,$4),($5,$6),($7,$8)", 1), ("($1,$2)", 2)];
        assert_eq!(
            merged,
            expected
                .map(|(tuples, times)| (format!("insert into t(a, b) values{tuples} on conflict do nothing"), times))
        );
        assert_eq!(
            plan_nulls("INSERT INTO t VALUES (?, ?)", 515, Dialect::MySql).iter().map(|run| run.1).collect::<Vec<_>>(),
            [2, 1]
        );
    }

    #[test]
    fn anything_whose_meaning_could_change_is_left_alone() {
        let statements = [
            "INSERT INTO t VALUES ($2, $1)",
            "INSERT INTO t VALUES ($1, lower($2))",
            "INSERT INTO t VALUES ($1, $2) ON CONFLICT (a) DO UPDATE SET b = t.b + excluded.b",
            "INSERT INTO t SELECT max(a) + 1, 0 FROM t UNION VALUES ($1, $2)",
            "INSERT INTO t VALUES ($1, $2), (1, 2)",
            "UPDATE t SET b = b + $2 WHERE a = $1",
        ];
        for statement in statements {
            assert_eq!(plan_nulls(statement, 9, Dialect::Postgres), [(statement.into(), 9)]);
        }
    }

    #[test]
    fn the_first_null_of_each_column_is_inserted_alone_if_the_server_coerces_nulls() {
        let mut values = vec![Value::Integer(1); 20];
        for index in [5, 7, 14, 16] {
            values[index] = Value::Null;
        }
        assert_eq!(list_insert_sizes(&values, MergeSafety::Safe), [10]);
        assert_eq!(list_insert_sizes(&values, MergeSafety::CoercesNulls), [2, 1, 4, 1, 2]);
        assert_eq!(list_insert_sizes(&values, MergeSafety::Unsafe), [1; 10]);
    }

    #[test]
    fn large_rows_are_merged_only_up_to_the_size_limit() {
        let values = vec![Value::Bytes(vec![0; MAX_MERGED_BYTES / 7]); 16];
        assert_eq!(list_insert_sizes(&values, MergeSafety::Safe), [3, 3, 2]);
    }
}
