fla_tests(golden_test FOLDERS . LINK fla_verify)
