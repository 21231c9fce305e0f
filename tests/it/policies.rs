//! The manual's IAM policies are enough for their roles.

use crate::harness::{MIB, Process, Site, name};

/// Temporary credentials that MinIO limits to one of the manual's policies.
fn role(site: &Site, index: usize) -> [(&'static str, String); 3] {
    let block = include_str!("../../docs/stores.md")
        .split("```json")
        .nth(index + 1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let policy = block.replace("BUCKET", site.server().bucket).replace("PREFIX/", &site.prefix);
    let mut assume = site.program("aws");
    assume.args("sts assume-role --region us-east-1 --role-arn arn:aws:iam::000000000000:role/test --role-session-name test --policy".split(' ')).arg(policy.trim());
    let credentials = Process::start(assume).exits(0).json()["Credentials"].clone();
    [
        ("AWS_ACCESS_KEY_ID", "AccessKeyId"),
        ("AWS_SECRET_ACCESS_KEY", "SecretAccessKey"),
        ("AWS_SESSION_TOKEN", "SessionToken"),
    ]
    .map(|(variable, field)| (variable, credentials[field].as_str().unwrap().into()))
}

#[test]
#[ignore = "needs MinIO and the AWS CLI"]
fn each_role_works_under_its_least_policy() {
    let site = Site::minio();
    let [reader, publisher, reporter] = [0, 1, 2].map(|index| role(&site, index));
    let run = |role: &[(&str, String); 3], line: &str| {
        let mut command = site.command(line);
        command.envs(role.clone());
        Process::start(command)
    };
    for (number, version) in [(1, "first"), (2, "first"), (2, "second")] {
        site.dir("trainer").save_as(number, version, 9 * MIB);
        assert!(!run(&publisher, "publish trainer URL -- true").exits(0).log().contains("WARN"));
    }
    for line in
        ["pin URL last", "tag URL prod last", &format!("rollback URL {}", name(1)), "prune URL --grace 0s"]
    {
        run(&publisher, line).exits(0);
    }
    for line in [
        "pull URL worker",
        "follow URL worker -- true",
        "wait URL --for ready",
        "ls URL",
        "status URL",
        "verify URL",
    ] {
        run(&reader, line).exits(0);
    }
    let follower = run(&reporter, "follow URL named --name named --tag prod");
    run(&reader, "wait URL --for loaded").exits(0);
    assert!(!follower.terminate().log().contains("WARN"));
    run(&reporter, "untag URL prod").exits(13).said("s3:PutObject");
    run(&reader, "reset URL").exits(13).said("s3:PutObject");
    run(&publisher, "push trainer s3://bucket/elsewhere").exits(13);
}
