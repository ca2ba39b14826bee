//! The login example, on a whole deployment.

use serde_json::json;

use crate::rig::{
    app::App,
    count, in_parallel,
    stack::{Stack, example},
};

fn start() -> Stack {
    let app = App::answering(|request| (if request.text().contains("right") { 200 } else { 401 }, String::new()));
    Stack::start("login", &example("login", &[]), app)
}

fn log_in(stack: &Stack, turn: usize, client: &str, user: &str, password: &str) -> u16 {
    stack.post(turn, client, "/login", &json!({ "username": user, "password": password })).status()
}

#[test]
fn a_hundred_parallel_guesses_reach_the_application_five_times_and_lock_nobody_else_out() {
    let stack = start();
    let statuses = in_parallel(100, 100, |n| {
        log_in(&stack, n, "192.0.2.1", ["ada@example.com", " ADA@example.com"][n / 50], "wrong")
    });
    assert_eq!((count(&statuses, &401), count(&statuses, &429), stack.app.received().len()), (5, 95, 5));

    for turn in [0, 1] {
        assert_eq!(log_in(&stack, turn, "192.0.2.1", "ada@example.com", "right"), 429);
        assert_eq!(log_in(&stack, turn, "192.0.2.2", "ada@example.com", "right"), 200);
        assert_eq!(log_in(&stack, turn, "192.0.2.1", "bob@example.com", "right"), 200);
    }
    assert!(stack.instances.iter().all(|instance| !instance.process.output().contains("ada@")));
}

#[test]
fn a_success_through_either_proxy_clears_the_count() {
    let stack = start();
    for turn in [0, 1] {
        assert_eq!([0, 1, 2, 3].map(|n| log_in(&stack, n, "192.0.2.1", "ada", "wrong")), [401; 4]);
        assert_eq!(log_in(&stack, turn, "192.0.2.1", "ada", "right"), 200);
        stack.await_outcomes(5 * (turn + 1));
    }
    assert_eq!(
        [0, 1, 2, 3, 4, 5].map(|n| log_in(&stack, n, "192.0.2.1", "ada", "wrong")),
        [401, 401, 401, 401, 401, 429]
    );
}

#[test]
fn with_tidegate_down_people_still_log_in_and_cannot_tag_themselves() {
    let mut stack = start();
    for turn in [0, 1] {
        stack.instances[turn].process.kill();
        let call = stack.post(turn, "192.0.2.1", "/login", &json!({ "password": "right" }));
        assert_eq!(call.header("x-tidegate-tags", "trusted").status(), 200);
        assert_eq!(stack.app.received()[turn].header("x-tidegate-tags"), None);
    }
}
