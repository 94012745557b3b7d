from tests.harness import line_of, wait_for


def check_hang(cluster, job, script, culprit, hosts, on=None):
    """With no --job, `diagnose` names the culprit at the line marked in the script, and a console opens there."""
    job.wait_for_log("READY")
    seen = []

    def is_hung():
        seen.append(cluster.json("diagnose", on=on) or {})
        return seen[-1].get("state") == "hung"

    wait_for(is_hung, lambda: f"a hang. The last: {seen[-1] or cluster.run('ranks', on=on).stderr}\n{job.log}")
    print(cluster.run("diagnose", on=on).stdout, cluster.run("jobs", on=on).stdout, sep="\n")
    assert seen[-1]["culprits"] == [culprit]
    assert (seen[-1]["where"][0]["file"], seen[-1]["where"][0]["line"]) == (str(script), line_of(script, "# culprit"))
    assert [(row["rank"], row["host"]) for row in cluster.json("ranks", on=on)["rows"]] == list(enumerate(hosts))
    assert "# culprit" in cluster.run("pdb", "--rank", str(culprit), "-c", "list", on=on).stdout
    assert "cannot be fully debugged" not in job.log
