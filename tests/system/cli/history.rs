//! The time machine from the command line.

use std::fs;

use serde_json::Value;

use super::{Run, at, names_in};
use crate::harness::{Fleet, Sandbox};

#[test]
fn a_sandbox_is_rolled_back_and_its_earlier_files_are_fetched_and_restored() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let run = |line: &str| {
        let mut command = at(&node, line);
        command.current_dir(fleet.dir());
        command
    };
    run("create --idle-timeout 0.1s")
        .exits(2)
        .complains("at least 1s");
    run("run --idle-action pause true")
        .exits(2)
        .complains("suspend, delete");
    let create =
        "create --name box --checkpoint-interval 1d --idle-timeout 2h --idle-action delete";
    let sandbox = Sandbox::new(&node.api, &run(create).prints());
    let info = sandbox.info();
    let habits = ["checkpoint_interval", "idle_timeout", "idle_action"].map(|field| &info[field]);
    assert_eq!(habits, ["1d", "2h", "delete"]);

    sandbox.sh("mkdir work; echo early > work/story");
    let full = run("checkpoint box").prints();
    assert!(run("ls").prints().contains("s ago"));
    let disk = run("checkpoint box --kind disk").prints();
    sandbox.sh("echo late > work/story");

    let rolled = run(&format!("rollback box {full}")).exits(0);
    let undo = rolled.stdout().trim().to_owned();
    rolled.complains(&format!("thawbox rollback box {undo}"));
    assert_eq!(sandbox.sh("cat work/story"), "early");
    let undone: Value = run(&format!("rollback box {undo} --json"))
        .prints()
        .parse()
        .unwrap();
    assert_eq!(undone["kind"], "rollback_sandbox");

    assert_eq!(run(&format!("snapshot label {disk} tidy")).prints(), "");
    let table = run("snapshot ls box --reason checkpoint").prints();
    let rows: Vec<Vec<_>> = table
        .lines()
        .map(|row| row.split_whitespace().collect())
        .collect();
    assert_eq!(rows.len(), 3, "{table}");
    assert_eq!(rows[1][..4], [&disk, &sandbox.id, "disk", "checkpoint"]);
    assert!(rows[1].ends_with(&["-", "tidy"]), "{table}");
    let cleared: Value = run(&format!("snapshot label {disk} --clear --json"))
        .prints()
        .parse()
        .unwrap();
    assert_eq!(cleared["label"], Value::Null);
    run(&format!("snapshot label {disk}")).exits(2);
    run("snapshot ls --reason whim")
        .exits(1)
        .complains("rolling");

    run(&format!("cp {disk}:work then")).prints();
    assert_eq!(
        fs::read(fleet.dir().join("then/story")).unwrap(),
        b"early\n"
    );
    run(&format!("snapshot restore {disk} work/story --to old")).prints();
    assert_eq!(sandbox.sh("cat old work/story"), "early\nlate");
    run(&format!("snapshot restore {disk} absent --sandbox box"))
        .exits(1)
        .complains("cannot restore absent");
    run(&format!("cp {disk}:/run/lock ."))
        .exits(1)
        .complains("not on a snapshot's disk");
    run(&format!("cp then {disk}:"))
        .exits(1)
        .complains("never changes");

    run(&format!("snapshot export {disk} images"))
        .exits(0)
        .complains("only a disk");
    assert_eq!(names_in(&fleet.dir().join("images")), ["disk.img"]);
    run(&format!("snapshot rm {disk}")).prints();
    for line in [format!("cp {disk}:work ."), format!("rollback box {disk}")] {
        run(&line)
            .exits(1)
            .complains(&format!("no snapshot {disk}"));
    }
}
