//! The repeated scenarios at full length.

use fairing_tests::{Cluster, Product, on_both_brokers, scenarios};

on_both_brokers!(
    twenty_rounds_of_churn_with_a_fast_handler,
    twenty_rounds_of_churn_with_a_slow_handler,
    ten_rounds_of_churn_in_each_order,
    fifty_simultaneous_first_starts,
    two_hundred_swaps_in_each_order,
    balances_through_ten_rounds_of_kills_and_crashes,
);

fn twenty_rounds_of_churn_with_a_fast_handler(cluster: &Cluster) {
    scenarios::churn(cluster, "none", 0, 20);
}

fn twenty_rounds_of_churn_with_a_slow_handler(cluster: &Cluster) {
    scenarios::churn(cluster, "none", 200, 20);
}

fn ten_rounds_of_churn_in_each_order(cluster: &Cluster) {
    scenarios::churn(cluster, "queue", 2, 10);
    scenarios::churn(cluster, "key", 200, 10);
}

fn fifty_simultaneous_first_starts(cluster: &Cluster) {
    scenarios::simultaneous_first_starts(cluster, 50);
}

fn two_hundred_swaps_in_each_order(cluster: &Cluster) {
    for order in ["none", "queue", "key"] {
        scenarios::swaps(cluster, order, 200);
    }
}

fn balances_through_ten_rounds_of_kills_and_crashes(cluster: &Cluster) {
    scenarios::balances(cluster, Product::Postgres, 10);
    scenarios::balances(cluster, Product::MariaDb, 10);
}
