//! Tests each kind of SMS provider, from the policy to the request that its mock receives.

use tidegate_testkit::process::repository_root;

use super::*;

#[test]
fn provider_and_text_are_chosen_by_country_and_a_declined_message_fails_over() {
    let aliyun = MockServer::with_handler(|_| (200, json!({ "Code": "isv.BUSINESS_LIMIT_CONTROL" }).to_string()));
    let tencent =
        MockServer::with_handler(|_| (200, json!({ "Response": { "SendStatusSet": [{ "Code": "Ok" }] } }).to_string()));
    let twilio = MockServer::with_handler(|_| (201, "{}".into()));
    let policy = format!(
        "
domain: shop
attributes: {{ phone: {{ type: phone }} }}
x-keys: &keys {{ key_id_env: ID, secret_env: KEY, sign_name: Shop }}
providers:
  aliyun: {{ <<: *keys, type: aliyun, url: 'http://127.0.0.1:{}', template: SMS_1 }}
  tencent: {{ <<: *keys, type: tencent, url: 'http://127.0.0.1:{}/', app_id: 14, parameters: ['{{code}}', 5] }}
  twilio: {{ type: twilio, url: 'http://127.0.0.1:{}', account_sid: AC1, token_env: KEY, from: MG{} }}
codes:
  login:
    to: phone
    text: {{ NO: 'Kode {{code}}', default: 'Code {{code}}' }}
    templates: {{ tencent: {{ CN: 007 }} }}
    providers: {{ CN: [aliyun, tencent], default: twilio }}",
        aliyun.port,
        tencent.port,
        twilio.port,
        "0".repeat(32)
    );
    let tidegate = TidegateProcess::start(&policy, |command| command.envs([("ID", "id"), ("KEY", "hunter2")]));
    for (phone, provider) in [("+8613800138000", "tencent"), ("+4740612345", "twilio"), ("+14155552671", "twilio")] {
        assert_eq!(tidegate.await_final_delivery_state(&tidegate.send_code(phone))["provider"], provider);
    }

    let sent = tencent.received()[0].json();
    let code = sent["TemplateParamSet"][0].as_str().unwrap();
    assert_eq!([&sent["TemplateId"], &sent["TemplateParamSet"][1]], ["007", "5"]);
    let declined = &aliyun.received()[0];
    assert!(declined.first_line.contains(&format!("TemplateCode=SMS_1&TemplateParam=%7B%22code%22%3A%22{code}%22")));
    assert_eq!(declined.header("host"), Some(&*format!("127.0.0.1:{}", aliyun.port)));
    for request in twilio.received() {
        let validity: u32 = request.body_text().split_once("&ValidityPeriod=").unwrap().1.parse().unwrap();
        assert!((180..240).contains(&validity), "{validity}");
    }
    for (request, word) in twilio.received().iter().zip(["Kode", "Code"]) {
        assert!(
            request.body_text().contains("&MessagingServiceSid=MG")
                && request.body_text().contains(&format!("&Body={word}+"))
        );
    }
    assert_eq!(tidegate.verify_code("+8613800138000", code).status(), 200);

    let manual = std::fs::read_to_string(repository_root().join("docs/operations.md")).unwrap();
    for name in tidegate.metrics().lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(name), "{name} is not in the manual");
    }
}

#[test]
fn yunpian_delivers_a_signed_text_whose_code_works() {
    let yunpian = MockServer::with_handler(|_| (200, json!({ "code": 0, "sid": 1 }).to_string()));
    let policy = format!(
        "
domain: shop
attributes: {{ phone: {{ type: phone }} }}
providers: {{ yunpian: {{ type: yunpian, url: 'http://127.0.0.1:{}', token_env: KEY, sign_name: Shop }} }}
codes: {{ login: {{ to: phone, text: '{{code}}', providers: yunpian }} }}",
        yunpian.port
    );
    let tidegate = TidegateProcess::start(&policy, |command| command.env("KEY", "hunter2"));
    assert_eq!(tidegate.await_final_delivery_state(&tidegate.send_code("+8613800138000"))["provider"], "yunpian");
    let request = &yunpian.received()[0];
    let rest = request.body_text().strip_prefix("apikey=hunter2&mobile=13800138000&text=%E3%80%90Shop%E3%80%91");
    assert_eq!(tidegate.verify_code("+8613800138000", &rest.unwrap()[..6]).status(), 200);
}

#[test]
fn the_example_prints_its_code_with_a_warning() {
    let policy = std::fs::read_to_string(repository_root().join("examples/codes.yaml")).unwrap();
    let tidegate = TidegateProcess::on_memory(&policy.replace("domain: codes", "domain: shop"));
    tidegate.await_final_delivery_state(&tidegate.send_code("13800138000"));
    let line = tidegate.log_lines_containing("验证码是 ").remove(0);
    assert!(line.contains("WARN") && !line.contains("13800138000"), "{line}");
    assert_eq!(tidegate.verify_code("13800138000", &line.split("验证码是 ").nth(1).unwrap()[..6]).status(), 200);
}
